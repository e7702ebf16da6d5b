"""Gated norms other than GDN's: Mamba2's, which gates first, and the one with a sigmoid gate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty
from layersim.ops.norm import GatedNorm, rms_normed
from layersim.spec.calls import Shape


class SigmoidNorm(GatedNorm):
    name, variant_of = "sigmoid_norm", "gated_norm"

    @staticmethod
    def reference(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
        """rmsnorm(x) * weight * sigmoid(z) for each head: [tokens, heads, dim] to [tokens, heads * dim]."""
        return (rms_normed(x, eps) * weight.float() * z.float().sigmoid()).flatten(1).to(x.dtype)


def _output_and_gate(tokens: int, width: int, make: Sampler) -> tuple[Tensor, Tensor]:
    """Values near sqrt(eps), so that a backend which drops eps fails."""
    return make.normal(tokens, width, std=6e-3), make.normal(tokens, 2 * width)[:, :width]


class GroupSquares(Op):
    name, variant_of = "group_squares", "gated_norm"
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, z: Tensor, ranks: int) -> Tensor:
        """This rank's share of the mean square of x * silu(z), for a group split over `ranks`: fp32 [tokens, 1]."""
        return (x.float() * F.silu(z.float())).pow(2).mean(-1, keepdim=True) / ranks

    @staticmethod
    def shape(x: Tensor, *rest: Any) -> Shape:
        return Shape.of(len(x), width=x.shape[1])

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x, len(x), 1, dtype=torch.float32)

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * (2 * shape["width"] * BF16 + FP32)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return *_output_and_gate(shape.tokens, shape["width"], make), 2


class GroupNorm(Op):
    name, variant_of = "group_norm", "gated_norm"
    per_token = (0, 1, 2)

    @staticmethod
    def reference(x: Tensor, z: Tensor, mean_square: Tensor | None, weight: Tensor, groups: int, eps: float) -> Tensor:
        """rmsnorm(x * silu(z)) * weight, over each of `groups` equal parts of the rows of x [tokens, width].

        z is a slice of wider rows. For a group that is split over ranks, mean_square [tokens, 1] is the whole group's.
        """
        gated = x.float() * F.silu(z.float())
        if mean_square is None:
            normed = rms_normed(gated.unflatten(1, (groups, -1)), eps).flatten(1)
        else:
            normed = gated * torch.rsqrt(mean_square + eps)
        return (normed * weight.float()).to(x.dtype)

    @staticmethod
    def shape(x: Tensor, z: Tensor, mean_square: Tensor | None, weight: Tensor, groups: int, eps: float) -> Shape:
        return Shape.of(len(x), groups=groups, dim=x.shape[1] // groups, split=mean_square is not None)

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x)

    def bytes(self, shape: Shape) -> float:
        return 3 * shape.tokens * shape["groups"] * shape["dim"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        groups, width = shape["groups"], shape["groups"] * shape["dim"]
        x, z = _output_and_gate(shape.tokens, width, make)
        mean_square = make.uniform(shape.tokens, 1, high=3e-5) if shape["split"] else None
        return x, z, mean_square, make.normal(width), groups, 1e-5
