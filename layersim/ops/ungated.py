"""Nemotron-H's feed-forward ops: the squared ReLU, and experts of it behind a sigmoid router."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.ops.moe import Moe, MoeSum, Route
from layersim.spec.calls import Shape


class Relu2(Op):
    name = "relu2"
    per_token = (0,)

    @staticmethod
    def reference(x: Tensor) -> Tensor:
        """relu(x) squared, of x [tokens, width]."""
        return F.relu(x).square()

    @staticmethod
    def shape(x: Tensor) -> Shape:
        return Shape.of(len(x), width=x.shape[1])

    @staticmethod
    def outputs(x: Tensor) -> Tensor:
        return empty(x)

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["width"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return (make.normal(shape.tokens, shape["width"]),)


class RouteSigmoid(Op):
    name, variant_of = "route_sigmoid", "route"
    per_token = (0,)
    tables = (1,)
    bytes, drivers, comparable = Route.bytes, Route.drivers, Route.comparable

    @staticmethod
    def reference(logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, scale: float) -> tuple[Tensor, Tensor]:
        """As `route`, with weights of sigmoid(logits) * scale. bias, fp32 [experts], sways the choice only."""
        scores = logits.float().sigmoid()
        ids = (scores + bias).topk(top_k, dim=-1).indices
        weights = scores.gather(1, ids)
        return (weights / weights.sum(-1, keepdim=True) if renormalize else weights) * scale, ids.int()

    @staticmethod
    def shape(logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, scale: float) -> Shape:
        return Route.shape(logits, top_k, renormalize)

    @staticmethod
    def outputs(logits: Tensor, bias: Tensor, top_k: int, renormalize: bool, scale: float) -> tuple[Tensor, ...]:
        return Route.outputs(logits, top_k, renormalize)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        logits, top_k, renormalize = Route().sample(shape, make)
        return logits, make.uniform(shape["experts"], high=0.1), top_k, renormalize, 2.5


class MoeRelu2(Op):
    name, variant_of = "moe_relu2", "moe"
    reads_weights = True
    shape, outputs = staticmethod(Moe.shape), staticmethod(Moe.outputs)
    setting, drivers, place = Moe.setting, Moe.drivers, Moe.place
    footprint, least_bytes = Moe.footprint, Moe.least_bytes

    @staticmethod
    def reference(
        x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
    ) -> Tensor:
        """`moe`, for experts without a gate: up is [held, width, hidden], and a squared ReLU follows it."""
        out = x.new_zeros(*ids.shape, x.shape[1])
        for expert, (own_up, own_down) in enumerate(zip(up, down, strict=True), first):
            token, choice = torch.where(ids == expert)
            answer = F.linear(Relu2.reference(F.linear(x[token], own_up)), own_down)
            out[token, choice] = (answer * weights[token, choice, None]).to(x.dtype)
        return out

    def flops(self, shape: Shape) -> float:
        return Moe().flops(shape) * 2 / 3

    def bytes(self, shape: Shape) -> float:
        used = shape["held"] * (1 - (1 - shape["top_k"] / shape["experts"]) ** shape.tokens)
        return (2 * used * shape["width"] + shape.tokens * (1 + shape["top_k"])) * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        x, gate_up, *rest = Moe().sample(shape, make)
        return x, gate_up[:, : shape["width"]].contiguous(), *rest


class MoeAdd(Op):
    name, variant_of = "moe_add", "moe_sum"
    per_token = (0, 1)

    @staticmethod
    def reference(routed: Tensor, shared: Tensor) -> Tensor:
        """Sums routed [tokens, top_k, hidden] and adds shared [tokens, hidden], which has no gate."""
        return routed.sum(dim=1) + shared

    @staticmethod
    def shape(routed: Tensor, shared: Tensor) -> Shape:
        return Shape.of(len(routed), hidden=routed.shape[2], top_k=routed.shape[1])

    @staticmethod
    def outputs(routed: Tensor, shared: Tensor) -> Tensor:
        return empty(shared)

    def bytes(self, shape: Shape) -> float:
        return (shape["top_k"] + 2) * shape.tokens * shape["hidden"] * BF16

    least_bytes = MoeSum.least_bytes

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        tokens, hidden = shape.tokens, shape["hidden"]
        return make.normal(tokens, shape["top_k"], hidden, std=0.3), make.normal(tokens, hidden)
