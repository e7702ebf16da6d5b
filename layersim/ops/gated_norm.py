"""The gated norms that follow a linear mixer. Mamba2's group norm applies its gate before it normalises."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Rowwise, Sampler, empty
from layersim.ops.norm import rms_normed
from layersim.spec.calls import Shape


class GatedNorm(Rowwise):
    name, axes, inputs = "gated_norm", ("heads", "dim"), 2
    options: ClassVar = {"sigmoid": False}
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid: bool = False) -> Tensor:
        """rmsnorm(x) * weight * silu(z) for each head: [tokens, heads, dim] to [tokens, heads * dim].

        If `sigmoid` is passed, as KDA and Comba do, the gate is sigmoid(z).
        """
        if sigmoid:
            return (rms_normed(x, eps) * weight.float() * z.float().sigmoid()).flatten(1).to(x.dtype)
        normed = rms_normed(x.flatten(0, 1), eps) * weight.float()
        return (normed * F.silu(z.flatten(0, 1).float())).reshape(x.shape[0], -1).to(x.dtype)

    def shape(self, x: Tensor, z: Tensor, weight: Tensor, eps: float, sigmoid: bool = False) -> Shape:
        return self.sized(len(x), heads=x.shape[1], dim=x.shape[2], sigmoid=sigmoid)

    def outputs(self, x: Tensor, *rest: Any) -> Tensor:
        return empty(x, len(x), x.shape[1] * x.shape[2])

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        """GDN's gate is a slice of wider rows, and KDA's sigmoid gate is contiguous."""
        heads, dim, sigmoid = shape["heads"], shape["dim"], shape.get("sigmoid", 0)
        z = make.normal(shape.tokens, heads if sigmoid else 2 * heads, dim)[:, -heads:]
        args = make.normal(shape.tokens, heads, dim, std=2e-3), z, make.normal(dim), 1e-6
        return (*args, True) if sigmoid else args


def _output_and_gate(tokens: int, width: int, make: Sampler) -> tuple[Tensor, Tensor]:
    """The values are near sqrt(eps), so that a backend which drops eps fails."""
    return make.normal(tokens, width, std=6e-3), make.normal(tokens, 2 * width)[:, :width]


class GroupSquares(Rowwise):
    name, variant_of = "group_squares", "gated_norm"
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, z: Tensor, ranks: int) -> Tensor:
        """This rank's share of the mean square of x * silu(z), for a group split over `ranks`: fp32 [tokens, 1]."""
        return (x.float() * F.silu(z.float())).pow(2).mean(-1, keepdim=True) / ranks

    def outputs(self, x: Tensor, *rest: Any) -> Tensor:
        return empty(x, len(x), 1, dtype=torch.float32)

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * (2 * shape["width"] * BF16 + FP32)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        return *_output_and_gate(shape.tokens, shape["width"], make), 2


class GroupNorm(Rowwise):
    name, variant_of = "group_norm", "gated_norm"
    axes, inputs = ("groups", "dim"), 2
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

    def shape(self, x: Tensor, z: Tensor, mean_square: Tensor | None, weight: Tensor, groups: int, eps: float) -> Shape:
        return Shape.of(len(x), groups=groups, dim=x.shape[1] // groups, split=mean_square is not None)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        groups, width = shape["groups"], shape["groups"] * shape["dim"]
        x, z = _output_and_gate(shape.tokens, width, make)
        mean_square = make.uniform(shape.tokens, 1, high=3e-5) if shape["split"] else None
        return x, z, mean_square, make.normal(width), groups, 1e-5
