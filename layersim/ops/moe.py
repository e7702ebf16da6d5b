"""Mixture of experts: choose the experts, run them, add their outputs to the shared expert's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty, require_at_most
from layersim.ops.dense import Swiglu
from layersim.spec.calls import Shape
from layersim.spec.request.values import Values


def distinct_logits(shape: Shape, make: Sampler) -> Tensor:
    """No two of a token's largest logits tie, even in bf16, so every backend must choose alike."""
    places = make.uniform(shape.tokens, shape["experts"]).argsort(dim=1)
    return (places / -8).to(make.dtype)


class Route(Op):
    name = "route"
    per_token = (0,)

    @staticmethod
    def reference(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        """The largest softmax weights (fp32) of logits [tokens, experts] and their ids (int32): [tokens, top_k]."""
        weights, ids = logits.float().softmax(dim=-1).topk(top_k, dim=-1)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()

    @staticmethod
    def shape(logits: Tensor, top_k: int, renormalize: bool) -> Shape:
        return Shape.of(len(logits), experts=logits.shape[1], top_k=top_k, renormalize=renormalize)

    @staticmethod
    def outputs(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, ...]:
        return tuple(empty(logits, len(logits), top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * (shape["experts"] * BF16 + 2 * shape["top_k"] * FP32)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * shape["experts"] * shape["top_k"],)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return distinct_logits(shape, make), shape["top_k"], bool(shape["renormalize"])

    def comparable(self, args: tuple[Any, ...], result: Any) -> tuple[Tensor | None, ...]:
        weights, ids = result
        return (torch.zeros_like(args[0], dtype=weights.dtype).scatter(1, ids.long(), weights),)


class Moe(Op):
    name = "moe"
    reads_weights = True

    @staticmethod
    def reference(
        x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
    ) -> Tensor:
        """Each token's weighted SwiGLU expert outputs, not yet summed: [tokens, top_k, hidden].

        gate_up [held, 2 * width, hidden] and down [held, hidden, width] are this rank's experts, from
        number `first` of `experts`. Choices that live on another rank give zeros.
        """
        out = x.new_zeros(*ids.shape, x.shape[1])
        for held in range(len(down)):
            token, choice = torch.where(ids == first + held)
            hidden = Swiglu.reference(F.linear(x[token], gate_up[held]))
            out[token, choice] = (F.linear(hidden, down[held]) * weights[token, choice, None]).to(x.dtype)
        return out

    @staticmethod
    def shape(
        x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
    ) -> Shape:
        held, hidden, width = down.shape
        return Shape.of(len(x), hidden=hidden, width=width, experts=experts, held=held, top_k=ids.shape[1])

    @staticmethod
    def outputs(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Tensor:
        return empty(x, *ids.shape, x.shape[1])

    def setting(self, values: Values) -> str:
        return values.routing

    def flops(self, shape: Shape) -> float:
        rows = shape.tokens * shape["top_k"] * shape["held"] / shape["experts"]
        return 6 * rows * shape["hidden"] * shape["width"]

    def bytes(self, shape: Shape) -> float:
        used = shape["held"] * (1 - (1 - shape["top_k"] / shape["experts"]) ** shape.tokens)
        return (3 * used * shape["width"] + shape.tokens * (1 + shape["top_k"])) * shape["hidden"] * BF16

    def least_bytes(self, shape: Shape, values: Values, backward: bool) -> float:
        """Skewed routing leaves more experts without a token, and their weights are not read."""
        if values.routing != "skewed":
            return self.bytes(shape)
        top_k, experts = shape["top_k"], shape["experts"]
        total = sum(1 / place for place in range(1, experts + 1))
        used = sum(1 - (1 - min(1, top_k / place / total)) ** shape.tokens for place in range(1, experts + 1))
        return self.bytes(shape) * min(1, used / experts / (1 - (1 - top_k / experts) ** shape.tokens))

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        rows, hidden, width = shape.tokens * shape["top_k"], shape["hidden"], shape["width"]
        return rows * hidden, rows * width, shape["held"] * hidden * width

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The weights, since each expert's last tile of rows is part empty, and the rows that are moved."""
        rows = shape.tokens * shape["top_k"]
        return shape["held"] * shape["hidden"] * shape["width"], rows * shape["hidden"], rows * shape["width"], rows

    def place(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * shape["top_k"] / shape["experts"],)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        held, hidden, width = shape["held"], shape["hidden"], shape["width"]
        weights, ids = Route.reference(distinct_logits(shape, make), shape["top_k"], True)
        gate_up = make.normal(held, 2 * width, hidden, std=hidden**-0.5)
        down = make.normal(held, hidden, width, std=width**-0.5)
        x = make.normal(shape.tokens, hidden)
        require_at_most(shape, "held", "experts")
        return x, gate_up, down, weights, ids, shape["experts"] - held, shape["experts"]


class MoeSum(Op):
    name = "moe_sum"
    per_token = (0, 1, 2)

    @staticmethod
    def reference(routed: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
        """Sums routed [tokens, top_k, hidden] and adds shared * sigmoid(shared_gate [tokens, 1])."""
        total = routed.sum(dim=1)
        return total if shared is None or shared_gate is None else total + shared * torch.sigmoid(shared_gate)

    @staticmethod
    def shape(routed: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Shape:
        return Shape.of(len(routed), hidden=routed.shape[2], top_k=routed.shape[1], shared=shared is not None)

    @staticmethod
    def outputs(routed: Tensor, *rest: Any) -> Tensor:
        return empty(routed, len(routed), routed.shape[2])

    def bytes(self, shape: Shape) -> float:
        return (shape["top_k"] + shape["shared"] + 1) * shape.tokens * shape["hidden"] * BF16

    def least_bytes(self, shape: Shape, values: Values, backward: bool) -> float:
        """The gradient of a sum is a view of the incoming one, so only the shared expert's gate has work to do."""
        return 3 * shape.get("shared", 0) * shape.tokens * shape["hidden"] * BF16 if backward else self.bytes(shape)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        routed = make.normal(shape.tokens, shape["top_k"], shape["hidden"], std=0.3)
        if not shape["shared"]:
            return routed, None, None
        return routed, make.normal(shape.tokens, shape["hidden"]), make.normal(shape.tokens, 1)
