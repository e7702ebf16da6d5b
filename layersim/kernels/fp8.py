"""What the kernels that write e4m3 share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import require, sizes
from layersim.kernels.sigmoid import reciprocal

BLOCK = 128


@triton.jit
def quantised(values: tl.tensor, scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    """fp32 to e4m3, by way of bf16 as an unfused layer would go; +0 where not `live`."""
    # Quotients of bf16 values often lie exactly between two e4m3 values, so the approximate one is corrected by its
    # remainder. `div_rn` would do as well, but takes a third of these kernels' time.
    limit, inverse = 512.0 * scale, reciprocal(scale)
    exact = tl.clamp(values.to(tl.bfloat16).to(tl.float32), -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    rough = exact * inverse
    scaled = tl.fma(tl.fma(-rough, scale, exact), inverse, rough)
    clamped = tl.clamp(scaled, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(live, clamped, 0.0).to(tl.float8e4nv)


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest, 1e-10) * (1.0 / 448.0)


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Cheaper than `quantised`, for kernels whose arithmetic would otherwise outlast their loads."""
    return tl.clamp(values * (1.0 / scale), -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def scaled_by_block(
    values: tl.tensor, scales: tl.tensor, tokens: int, first_block: int, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Also stores the scales of values [COLUMNS]. `scales` points at this token's entry for block 0."""
    groups = tl.reshape(values, [COLUMNS // 128, 128])
    found = scale_for(tl.max(tl.abs(groups), 1))
    block = first_block + tl.arange(0, COLUMNS // 128)
    tl.store(scales + block.to(tl.int64) * tokens, found, block < BLOCKS)
    return tl.reshape(scaled(groups, found[:, None]), [COLUMNS])


def check_scale(scale: Tensor) -> None:
    if scale.numel() != 1 or scale.dtype != torch.float32:
        raise ValueError(f"scale must be one torch.float32 value, not {scale.dtype} {list(scale.shape)}")


def new_operand(like: Tensor, tokens: int, width: int, scale: Tensor | None, scaling: str) -> tuple[Tensor, Tensor]:
    """Uninitialised e4m3 values, and the scales that go with them: `scale` itself, or ones to be filled."""
    if scaling not in ("tensor", "row", "block") or (scale is None) == (scaling == "tensor"):
        raise ValueError(f"scaling must be tensor with a scale, or row or block without one, not {scaling!r}")
    if scaling == "block" and width % BLOCK:
        raise ValueError(f"block scales need a width in multiples of {BLOCK}, not {width}")
    if scale is None:
        scale = like.new_empty(width // BLOCK if scaling == "block" else 1, tokens, dtype=torch.float32)
        scale = scale.T if scaling == "block" else scale.view(tokens, 1)
    else:
        check_scale(scale)
    return like.new_empty(tokens, width, dtype=torch.float8_e4m3fn), scale


def padded_rows(out: Tensor, scale: Tensor, batch: int, rows: int, dim: int) -> int:
    """Checks the buffer and the scale, and returns the buffer's rows for each batch entry."""
    total = sizes("out", out, 2)[0]
    if total % batch or total < batch * rows:
        raise ValueError(f"out must have {batch} x padded rows, with padded at least {rows}, not {total} rows")
    require("out", out, (total, dim), torch.float8_e4m3fn, dense=True)
    check_scale(scale)
    return total // batch
