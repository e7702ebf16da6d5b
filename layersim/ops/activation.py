"""Activations other than SwiGLU."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.spec.calls import Shape


class Gelu(Op):
    name = "gelu"
    per_token = (0,)

    @staticmethod
    def reference(x: Tensor, gated: bool) -> Tensor:
        """GELU in its tanh form. If `gated`, x [tokens, 2 * width] has the gate first and gives gelu(gate) * up."""
        if not gated:
            return F.gelu(x, approximate="tanh")
        gate, up = x.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up

    @staticmethod
    def shape(x: Tensor, gated: bool) -> Shape:
        return Shape.of(len(x), width=x.shape[1] // (1 + gated), gated=gated)

    @staticmethod
    def outputs(x: Tensor, gated: bool) -> Tensor:
        return empty(x, len(x), x.shape[1] // (1 + gated))

    def bytes(self, shape: Shape) -> float:
        return (2 + shape["gated"]) * shape.tokens * shape["width"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, (1 + shape["gated"]) * shape["width"]), bool(shape["gated"])


class Silu(Op):
    name = "silu"

    @staticmethod
    def reference(x: Tensor) -> Tensor:
        """x * sigmoid(x), of x [tokens, width]."""
        return F.silu(x)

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
