"""FP8 values and their scales, and the op that makes them from activations."""

from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler, empty
from layersim.spec.calls import Shape
from layersim.spec.models.precision import BLOCK, Scaling

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
LEAST_AMAX = 1e-10
REQUANTISED_TOLERANCE = 0.03
"""Neighbouring e4m3 values lie 9% apart, so rounding to bf16 first, or not, moves the whole result by up to 2%."""


def scaling_dims(scaling: Scaling) -> dict[str, int]:
    return {"by_row": scaling == "row", "by_block": scaling == "block"}


def scaling_of(shape: Shape) -> Scaling:
    return "row" if shape["by_row"] else "block" if shape["by_block"] else "tensor"


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    """Returns fp32. Each scale covers an equal share of the last two axes."""
    tiles = values.float().unflatten(-1, (scales.shape[-1], -1)).unflatten(-3, (scales.shape[-2], -1))
    return (tiles * scales[..., None, :, None]).flatten(-2).flatten(-3, -2)


def column_major(scales: Tensor) -> Tensor:
    return scales.T.contiguous().T


def weight_scales_size(size: tuple[int, ...], scaling: Scaling) -> tuple[int, ...]:
    *experts, outputs, inputs = size
    return *experts, *{"tensor": (1, 1), "row": (outputs, 1), "block": (outputs // BLOCK, inputs // BLOCK)}[scaling]


def require_whole_blocks(scaling: Scaling, *widths: int) -> None:
    for width in widths:
        if scaling == "block" and width % BLOCK:
            raise ValueError(f"block scales need widths in multiples of {BLOCK}, not {width}")


def sample_weight(make: Sampler, scaling: Scaling, *size: int) -> tuple[Tensor, Tensor]:
    """e4m3 values and scales that differ enough to show a misplaced one."""
    require_whole_blocks(scaling, *size[-2:])
    scales = make.uniform(*weight_scales_size(size, scaling), low=0.5, high=1.5) * size[-1] ** -0.5 / 100
    return to_e4m3(make.normal(*size, std=100)), scales


def sample_scale(make: Sampler, scaling: Scaling) -> Tensor | None:
    """A fixed scale that is small enough for some values to be clamped."""
    return make.uniform(1, 1, low=0.01, high=0.012) if scaling == "tensor" else None


class Fp8Op(Op):
    """An op whose shapes have `scaling_dims`."""

    def dtype(self, shape: Shape) -> str:
        return {"tensor": "fp8-tensor", "row": "fp8-row", "block": "fp8"}[scaling_of(shape)]


class Quantizer(Fp8Op):
    """An op whose first two results are e4m3 values and their scales."""

    tolerance = REQUANTISED_TOLERANCE

    def comparable(self, args: Arguments, result: Any) -> tuple[Tensor | None, ...]:
        values, scales, *rest = result
        return dequantized(values, scales), scales, *rest


class Quantize(Quantizer):
    name = "quantize"
    per_token = (0,)

    @staticmethod
    def reference(x: Tensor, scale: Tensor | None, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """x [tokens, width] to e4m3 values and fp32 scales, whose product is x.

        `tensor` uses and returns the fixed `scale` [1, 1]. `row` gives [tokens, 1] and `block` gives column-major
        [tokens, width / 128], each the largest magnitude over 448.
        """
        if scale is not None:
            return to_e4m3(x.float() / scale), scale
        groups = x.float().unflatten(1, (-1, BLOCK if scaling == "block" else x.shape[1]))
        scales = groups.abs().amax(dim=2).clamp_min(LEAST_AMAX) / E4M3_MAX
        return to_e4m3(groups / scales[..., None]).flatten(1), column_major(scales) if scaling == "block" else scales

    def shape(self, x: Tensor, scale: Tensor | None, scaling: Scaling) -> Shape:
        return self.sized(len(x), width=x.shape[1], **scaling_dims(scaling))

    def outputs(self, x: Tensor, scale: Tensor | None, scaling: Scaling) -> tuple[Tensor, Tensor]:
        tokens, width = x.shape
        if scale is None and scaling == "block":
            scale = empty(x, width // BLOCK, tokens, dtype=torch.float32).T
        return empty(x, dtype=E4M3), empty(x, tokens, 1, dtype=torch.float32) if scale is None else scale

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * (BF16 + 1 + shape["by_block"] * FP32 / BLOCK)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        scaling = scaling_of(shape)
        require_whole_blocks(scaling, shape["width"])
        x = make.normal(shape.tokens, shape["width"], std=2) * make.uniform(shape.tokens, 1, low=0.3).to(make.dtype)
        return x, sample_scale(make, scaling), scaling
