"""The experts' first GEMM in block FP8. It ends with SwiGLU and the quantisation of its result.

Each sum is kept in the unit of the current block's scales, so that the tensor cores can add to it directly. A second
accumulator for each block's product would leave no registers for a tile of this size. The tensor cores add with fewer
bits than fp32, so the error grows with the hidden size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.fp8 import BLOCK, scale_for, scaled
from layersim.kernels.sigmoid import reciprocal, sigmoid

WARPS, STAGES = 8, 4
LEAST_UNIT = tl.constexpr(1e-24)
"""Keeps the ratio of two blocks' units finite where a scale is zero."""


@triton.jit
def _scales(sources: tl.tuple, block: int, BLOCKS: tl.constexpr) -> tl.tuple:
    """One block's scales of the rows, the gate and up."""
    of_rows, stride, of_gate, of_up = sources
    live = block < BLOCKS
    return (
        tl.load(of_rows + block * stride, live, 1.0),
        tl.load(of_gate + block, live, 1.0),
        tl.load(of_up + block, live, 1.0),
    )


@triton.jit
def _units(scales: tl.tuple) -> tl.tuple:
    return tl.maximum(scales[0] * scales[1], LEAST_UNIT), tl.maximum(scales[0] * scales[2], LEAST_UNIT)


@triton.jit
def _tile(
    operands: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    x, x_scales, stride, gate_up, gate_up_scales, weights, order, hidden, hidden_scales = operands
    expert, start, rows, column = tile
    BLOCKS: tl.constexpr = HIDDEN // 128
    row = tl.arange(0, ROWS)
    live = row < rows
    choice = tl.load(order + start + row, live, 0)
    weight = tl.load(weights + choice)
    inputs = x + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, 128)[None, :]
    gate_row = 2 * expert * WIDTH + column
    of_gate = gate_up_scales + gate_row // 128 * BLOCKS
    sources = x_scales + choice // TOP_K, stride, of_gate, of_gate + WIDTH // 128 * BLOCKS
    gate, up = tl.zeros([ROWS, 128], tl.float32), tl.zeros([ROWS, 128], tl.float32)
    coming = _scales(sources, 0, BLOCKS)
    before = _units(coming)
    for block in range(BLOCKS):
        # Triton does not prefetch the scales, so each turn loads those of the next.
        now = _units(coming)
        coming = _scales(sources, block + 1, BLOCKS)
        values = tl.load(inputs + block * 128, live[:, None], 0.0)
        first, second = gate_up.load([gate_row, block * 128]), gate_up.load([gate_row + WIDTH, block * 128])
        gate = tl.dot(values, tl.trans(first), gate * (before[0] * reciprocal(now[0]))[:, None])
        up = tl.dot(values, tl.trans(second), up * (before[1] * reciprocal(now[1]))[:, None])
        before = now
    gate, up = gate * before[0][:, None], up * before[1][:, None]
    active = gate * sigmoid(gate) * up
    scale, place = scale_for(tl.max(tl.abs(active), 1)), (start + row).to(tl.int64)
    target = hidden + place[:, None] * WIDTH + column + tl.arange(0, 128)[None, :]
    tl.store(target, scaled(active, scale[:, None]), live[:, None])
    tl.store(hidden_scales + place * (WIDTH // 128) + column // 128, scale * weight, live)


@triton.jit(do_not_specialize=["stride"])
def layersim_experts_up_fp8(
    x: tl.tensor,
    x_scales: tl.tensor,
    stride: int,
    gate_up: tl.tensor,
    gate_up_scales: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    entry = tiles + tl.program_id(0) // (WIDTH // 128) * 3
    expert, rows = tl.load(entry), tl.load(entry + 2)
    operands = x, x_scales, stride, gate_up, gate_up_scales, weights, order, hidden, hidden_scales
    tile = expert, tl.load(entry + 1), rows, tl.program_id(0) % (WIDTH // 128) * 128
    if (rows > 0) & (expert < HELD):
        if ROWS > 64 and rows <= 64:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, 64)
        else:
            _tile(operands, tile, TOP_K, HIDDEN, WIDTH, ROWS)


def project_up_fp8(
    x: Tensor,
    x_scales: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    weights: Tensor,
    order: Tensor,
    tiles: Tensor,
    rows: int,
) -> tuple[Tensor, Tensor]:
    """The activations [choices, width], in `order`, and their row-major scales, which include the routing weights."""
    held, width, size = len(gate_up), gate_up.shape[1] // 2, x.shape[1]
    hidden, scales = x.new_empty(len(order), width), x.new_empty(len(order), width // BLOCK, dtype=torch.float32)
    matrix = TensorDescriptor.from_tensor(gate_up.view(-1, size), [BLOCK, BLOCK])
    layersim_experts_up_fp8[(len(tiles) * width // BLOCK,)](
        *(x, x_scales, x_scales.stride(1), matrix, gate_up_scales, weights, order, tiles, hidden, scales),
        *(held, weights.shape[1], size, width, rows),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return hidden, scales
