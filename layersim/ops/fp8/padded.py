"""Producers: glue ops that write an FP8 GEMM's operand into the caller's buffer, with zero rows up to a whole tile.

Each ends with a fixed scale [1, 1] and that buffer, e4m3 [batch * padded, dim]. Values are computed in fp32, rounded
to bf16, divided by the scale and clamped to +-448.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Arguments, Op, Sampler, empty
from layersim.ops.fp8.quantize import E4M3, REQUANTISED_TOLERANCE, sample_scale, to_e4m3
from layersim.ops.norm import AdaptiveNorm
from layersim.spec.calls import Shape


def padded_rows(rows: int) -> int:
    return 16 if rows <= 16 else -(-rows // 64) * 64


def _store(values: Tensor, scale: Tensor, out: Tensor) -> None:
    """values is [groups, rows, dim]; each group is padded by itself."""
    rows, out = values.shape[1], out.unflatten(0, (len(values), -1))
    out[:, :rows] = to_e4m3(values.bfloat16().float() / scale)
    if rows < out.shape[1]:  # Inductor cannot fill an empty FP8 slice
        out[:, rows:].zero_()


class Producer(Op):
    tolerance, fixed_rows = REQUANTISED_TOLERANCE, True
    inputs: ClassVar[int] = 1

    def shape(self, x: Tensor, *rest: Any) -> Shape:
        return Shape.of(x.shape[1], batch=len(x), dim=x.shape[2])

    def outputs(self, *args: Any) -> Tensor | None:
        return None

    def dtype(self, shape: Shape) -> str:
        return "fp8-tensor"

    def read(self, shape: Shape) -> int:
        """How many bf16 tensors of the input's size it moves."""
        return self.inputs

    def bytes(self, shape: Shape) -> float:
        return shape["batch"] * shape["dim"] * (self.read(shape) * shape.tokens * BF16 + padded_rows(shape.tokens))

    def sources(self, shape: Shape, make: Sampler) -> Arguments:
        count = self.read(shape)
        return make.normal(shape["batch"], shape.tokens, count * shape["dim"], std=2).chunk(count, dim=2)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        stale = torch.full((shape["batch"] * padded_rows(shape.tokens), shape["dim"]), 448.0, device=make.device)
        return *self.sources(shape, make), sample_scale(make, "tensor"), stale.to(E4M3)

    def comparable(self, args: Arguments, result: Any) -> tuple[Tensor | None, ...]:
        return args[-1].float(), result


class PaddedNorm(Producer):
    name, variant_of, updates = "padded_norm", "norm", (9,)

    @staticmethod
    def reference(
        x: Tensor,
        residual: Tensor | None,
        gate: Tensor | None,
        weight: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        eps: float,
        centered: bool,
        scale: Tensor,
        out: Tensor,
    ) -> Tensor:
        """`adaptive_norm`, with each batch entry padded. Returns the sum."""
        normed, total = AdaptiveNorm.reference(x, residual, gate, weight, gamma, beta, eps, centered)
        _store(normed, scale, out)
        return total

    def shape(self, x: Tensor, *rest: Any) -> Shape:
        return AdaptiveNorm().shape(x, *rest)

    def outputs(self, *args: Any) -> Tensor:
        return args[0] if args[1] is None else empty(args[0])

    def read(self, shape: Shape) -> int:
        return 3 if shape["residual"] else 1

    def sources(self, shape: Shape, make: Sampler) -> Arguments:
        return AdaptiveNorm().sample(shape, make)


class PaddedSwiglu(Producer):
    name, variant_of, updates, inputs = "padded_swiglu", "swiglu", (3,), 2

    @staticmethod
    def reference(gate: Tensor, up: Tensor, scale: Tensor, out: Tensor) -> None:
        """silu(gate) * up, each [batch, rows, dim], padded once after all batch * rows rows."""
        _store((F.silu(gate.float()) * up.float()).flatten(0, 1)[None], scale, out)


class PaddedGelu(Producer):
    name, variant_of, updates = "padded_gelu", "gelu", (3,)

    @staticmethod
    def reference(x: Tensor, up: Tensor | None, scale: Tensor, out: Tensor) -> None:
        """gelu(x), times `up` if that is given, padded as `padded_swiglu` is."""
        values = F.gelu(x.float(), approximate="tanh")
        _store((values if up is None else values * up.float()).flatten(0, 1)[None], scale, out)

    def shape(self, x: Tensor, *rest: Any) -> Shape:
        return Shape.of(x.shape[1], batch=len(x), dim=x.shape[2], gated=rest[0] is not None)

    def read(self, shape: Shape) -> int:
        return 1 + shape["gated"]

    def sources(self, shape: Shape, make: Sampler) -> Arguments:
        return (*super().sources(shape, make), None)[:2]


class PaddedQuantize(Producer):
    name, variant_of, updates = "padded_quantize", "quantize", (2,)

    @staticmethod
    def reference(x: Tensor, scale: Tensor, out: Tensor) -> None:
        """x [batch, rows, dim] as it is, padded as `padded_swiglu` is."""
        _store(x.flatten(0, 1)[None], scale, out)
