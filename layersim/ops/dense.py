"""Ops that treat every token alike: lookups, projections and the SwiGLU activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape


class Embedding(Op):
    name = "embedding"
    per_token = (0,)

    @staticmethod
    def reference(ids: Tensor, weight: Tensor, first: int) -> Tensor:
        """ids [tokens] to [tokens, hidden]. `weight` starts at word `first`; other words give zeros."""
        mine = (ids >= first) & (ids < first + weight.shape[0])
        return F.embedding((ids - first) * mine, weight).masked_fill(~mine[:, None], 0)

    @staticmethod
    def shape(ids: Tensor, weight: Tensor, first: int) -> Shape:
        return Shape.of(len(ids), hidden=weight.shape[1])

    @staticmethod
    def outputs(ids: Tensor, weight: Tensor, first: int) -> Tensor:
        return empty(weight, len(ids), weight.shape[1])

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.uniform(shape.tokens, high=2048).long(), make.normal(1024, shape["hidden"]), 512


class Linear(Op):
    name = "linear"
    reads_weights = True

    @staticmethod
    def reference(x: Tensor, weight: Tensor) -> Tensor:
        """x [tokens, inputs] and weight [outputs, inputs] to [tokens, outputs]."""
        return F.linear(x, weight)

    @staticmethod
    def shape(x: Tensor, weight: Tensor) -> Shape:
        return Shape.of(len(x), inputs=weight.shape[1], outputs=weight.shape[0])

    @staticmethod
    def outputs(x: Tensor, weight: Tensor) -> Tensor:
        return empty(x, len(x), len(weight))

    def flops(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["inputs"] * shape["outputs"]

    def bytes(self, shape: Shape) -> float:
        inputs, outputs = shape["inputs"], shape["outputs"]
        return (inputs * outputs + shape.tokens * (inputs + outputs)) * BF16

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        inputs, outputs = shape["inputs"], shape["outputs"]
        return shape.tokens * inputs, shape.tokens * outputs, inputs * outputs

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        inputs = shape["inputs"]
        return make.normal(shape.tokens, inputs), make.normal(shape["outputs"], inputs, std=inputs**-0.5)


class LinearBias(Op):
    name = "linear_bias"
    variant_of = "linear"
    reads_weights = True
    flops, bytes, footprint = Linear.flops, Linear.bytes, Linear.footprint

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`linear`, plus bias [outputs]."""
        return F.linear(x, weight, bias)

    @staticmethod
    def shape(x: Tensor, weight: Tensor, bias: Tensor) -> Shape:
        return Linear.shape(x, weight)

    @staticmethod
    def outputs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return Linear.outputs(x, weight)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return *Linear().sample(shape, make), make.normal(shape["outputs"])


class Swiglu(Op):
    name = "swiglu"
    per_token = (0,)

    @staticmethod
    def reference(gate_up: Tensor) -> Tensor:
        """[tokens, 2 * width], the gate first, to silu(gate) * up."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    @staticmethod
    def shape(gate_up: Tensor) -> Shape:
        return Shape.of(len(gate_up), width=gate_up.shape[1] // 2)

    @staticmethod
    def outputs(gate_up: Tensor) -> Tensor:
        return empty(gate_up, len(gate_up), gate_up.shape[1] // 2)

    def bytes(self, shape: Shape) -> float:
        return 3 * shape.tokens * shape["width"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return (make.normal(shape.tokens, 2 * shape["width"]),)


class LastTokens(Op):
    name = "last_tokens"
    sequential = True

    @staticmethod
    def reference(x: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden] to [sequences, hidden]: the only rows that prefill needs logits for."""
        return torch.index_select(x, 0, batch.last_rows)

    @staticmethod
    def shape(x: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(batch.pieces), hidden=x.shape[1])

    @staticmethod
    def outputs(x: Tensor, batch: Batch) -> Tensor:
        return empty(x, len(batch.pieces), x.shape[1])

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, shape["hidden"]), make.batch(shape, row_is_sequence=True)
