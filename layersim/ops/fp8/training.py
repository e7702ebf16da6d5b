"""A projection that trains in FP8 as torchao's float8 training does: bf16 operands, cast anew for each of its GEMMs."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Arguments, Sampler
from layersim.ops.dense import Linear
from layersim.ops.fp8.quantize import E4M3, LEAST_AMAX, Fp8Op, scaling_dims, scaling_of
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.models.precision import Scaling

Cast = tuple[Tensor, Tensor]
"""A contiguous FP8 matrix, and fp32 scales [1] or [rows] whose product with it is the original."""
GRADIENT_DTYPES = {"tensor": torch.float8_e5m2, "row": E4M3}
"""With one scale for the whole gradient, it needs the wider range of e5m2."""


def _cast(x: Tensor, dtype: torch.dtype, scaling: Scaling, scales: Tensor | None = None) -> Cast:
    """`scales` are those of x's transpose, which serve again if they cover the whole tensor."""
    most = torch.finfo(dtype).max
    if scaling == "row":
        scales = (x.abs().amax(dim=1).float().clamp_min(LEAST_AMAX) / most).log2().ceil().exp2()
    elif scales is None:
        scales = x.abs().amax().float().clamp_min(LEAST_AMAX).view(1) / most
    return (x.float() * scales.reciprocal()[:, None]).clamp(-most, most).to(dtype).contiguous(), scales


def forward_casts(x: Tensor, weight: Tensor, scaling: Scaling) -> tuple[Cast, Cast, Cast]:
    """Casts x, its transpose for the weight's gradient, and the weight."""
    rows = _cast(x, E4M3, scaling)
    return rows, _cast(x.T, E4M3, scaling, rows[1]), _cast(weight, E4M3, scaling)


def backward_casts(gradient: Tensor, weight: Tensor, weight_scales: Tensor, scaling: Scaling) -> tuple[Cast, ...]:
    """Casts the result's gradient, its transpose, and the weight's transpose."""
    dtype = GRADIENT_DTYPES[scaling]
    rows = _cast(gradient, dtype, scaling)
    return rows, _cast(gradient.T, dtype, scaling, rows[1]), _cast(weight.T, E4M3, scaling, weight_scales)


def widened_product(left: Cast, right: Cast, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
    """left @ right.T, plus the bias. With `fast`, a GPU may sum with fewer bits."""
    out = F.linear(*(values.float() * scales[:, None] for values, scales in (left, right)))
    return (out if bias is None else out + bias).to(dtype)


class Steps(NamedTuple):
    """The parts that a backend can replace."""

    product: Callable[..., Tensor] = widened_product
    forward_casts: Callable[..., Any] = forward_casts
    backward_casts: Callable[..., Any] = backward_casts

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
        return _ThreeGemms.apply(x, weight, bias, scaling, self)


class _ThreeGemms(torch.autograd.Function):
    """It saves x in FP8 and keeps no FP8 copy of the weight, as torchao does when it is compiled."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, steps: Steps) -> Tensor:
        rows, columns, matrix = steps.forward_casts(x.detach(), weight.detach(), scaling)
        ctx.save_for_backward(weight, matrix[1], *columns)
        ctx.scaling, ctx.steps = scaling, steps
        return steps.product(rows, matrix, x.dtype, bias, fast=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scales, *x_columns = ctx.saved_tensors
        rows, columns, matrix = ctx.steps.backward_casts(gradient.detach(), weight.detach(), weight_scales, ctx.scaling)
        products = (
            ctx.steps.product(*pair, weight.dtype, None, fast=False) for pair in ((rows, matrix), (columns, x_columns))
        )
        return *products, gradient.sum(dim=0) if ctx.needs_input_grad[2] else None, None, None


class LinearFp8Dynamic(Fp8Op):
    name, variant_of = "linear_fp8_dynamic", "linear"
    options: ClassVar = {"bias": False}
    fp8_math = reads_weights = True
    flops, bytes, footprint, outputs = Linear.flops, Linear.bytes, Linear.footprint, Linear.outputs
    # The casts' time follows the size of each operand.
    drivers = Linear.footprint

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
        """`linear`, with both operands of its GEMM, and of those for the two gradients, first rounded to FP8.

        `tensor` scales an operand by its largest magnitude, and gradients are e5m2. `row` scales each of its rows
        along the GEMM's inner axis by a power of two, and gradients are e4m3 like the rest.
        """
        return Steps().linear(x, weight, bias, scaling)

    def shape(self, x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Shape:
        outputs, inputs = weight.shape
        return self.sized(len(x), inputs=inputs, outputs=outputs, **scaling_dims(scaling), bias=bias is not None)

    def case(self, shape: Shape) -> tuple[str, ...]:
        """A bias leaves the casts and the GEMMs as they are."""
        return shape.frozen

    def roofline_ms(self, shape: Shape, card: Card) -> float:
        """A GEMM waits for its casts, so the times add up. Each of the three GEMMs gets a third of the casts."""
        x, gradient, weight = Linear().footprint(shape)
        # An operand is read for its scales, read again, and written twice. The weight is read once more.
        cast_bytes = (x + gradient + weight) * (2 * BF16 + 2) + weight * BF16
        return super().roofline_ms(shape, card) + card.roofline_ms(0, cast_bytes / 3)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        if (scaling := scaling_of(shape)) not in GRADIENT_DTYPES:
            raise ValueError("training with block scales is not modelled")
        x, weight, *bias = Linear().sample(shape, make)
        # Rows of different sizes show a misplaced scale.
        x, weight = (each * make.uniform(len(each), 1, low=0.3).to(make.dtype) for each in (x, weight))
        return x, weight, bias[0] if bias else None, scaling
