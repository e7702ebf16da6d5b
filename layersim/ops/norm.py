"""RMSNorm of the residual stream, and the gated norm that follows a linear mixer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.spec.calls import Shape


def rms_normed(x: Tensor, eps: float) -> Tensor:
    """Over the last axis, in fp32."""
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def norm_scale(weight: Tensor, zero_centered: bool) -> Tensor:
    """What a norm multiplies by, in fp32."""
    return weight.float() + 1.0 if zero_centered else weight.float()


class Norm(Op):
    name = "norm"
    consumes = (0, 1)
    per_token = (0, 1)

    @staticmethod
    def reference(
        x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns rmsnorm(x + residual) * weight and the sum, each [tokens, hidden].

        `zero_centered` scales by 1 + weight. A backend may overwrite x and residual.
        """
        total = x if residual is None else x.float() + residual.float()
        normed = rms_normed(total, eps) * norm_scale(weight, zero_centered)
        return normed.to(x.dtype), total.to(x.dtype)

    @staticmethod
    def shape(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> Shape:
        return Shape.of(len(x), hidden=x.shape[1], residual=residual is not None, zero_centered=zero_centered)

    @staticmethod
    def outputs(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        return empty(x), x if residual is None else empty(x)

    def bytes(self, shape: Shape) -> float:
        return (4 if shape["residual"] else 2) * shape.tokens * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        size = shape.tokens, shape["hidden"]
        # Values near sqrt(eps), so that a backend which drops eps fails.
        residual = make.normal(*size, std=4e-3) if shape["residual"] else None
        weight = make.normal(size[1], std=0.5)
        return make.normal(*size, std=2e-3), residual, weight, 1e-6, bool(shape["zero_centered"])


class GatedNorm(Op):
    name = "gated_norm"
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
        """rmsnorm(x) * weight * silu(z) for each head: [tokens, heads, dim] to [tokens, heads * dim]."""
        normed = rms_normed(x.flatten(0, 1), eps) * weight.float()
        return (normed * F.silu(z.flatten(0, 1).float())).reshape(x.shape[0], -1).to(x.dtype)

    @staticmethod
    def shape(x: Tensor, *rest: Any) -> Shape:
        return Shape.of(len(x), heads=x.shape[1], dim=x.shape[2])

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x, len(x), x.shape[1] * x.shape[2])

    def bytes(self, shape: Shape) -> float:
        return 3 * shape.tokens * shape["heads"] * shape["dim"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        heads, dim = shape["heads"], shape["dim"]
        z = make.normal(shape.tokens, 2 * heads, dim)[:, heads:]
        return make.normal(shape.tokens, heads, dim, std=2e-3), z, make.normal(dim), 1e-6
