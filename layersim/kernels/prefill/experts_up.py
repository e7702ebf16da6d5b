"""The experts' first GEMM, in bf16 or block FP8. It ends with SwiGLU, the routing weight and any quantisation."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.fp8 import BLOCK, scale_for, scaled
from layersim.kernels.launch import dividing
from layersim.kernels.prefill.start_sum import start_sum
from layersim.kernels.sigmoid import reciprocal, sigmoid

LEAST_SCALE = tl.constexpr(1e-24)
"""Keeps the ratio of two blocks' scales finite where one of them is zero."""


class Tiling(NamedTuple):
    columns: int
    depth: int
    extra: int
    """An expert's last tile joins the one before it if it has at most this many rows."""
    least_extra: int
    warps: int
    stages: int
    promote: bool = False
    wide: bool = False


def tiling_for(rows: int, fp8: bool) -> Tiling:
    if fp8:
        return Tiling(BLOCK, BLOCK, 32, 32, 8, 4) if rows == 128 else Tiling(BLOCK, BLOCK, 0, 0, 8, 4)
    return Tiling(128, 64, 32, 16, 8, 4) if rows == 128 else Tiling(64, 64, 0, 0, 4, 4)


@triton.jit
def _rescaled(total: tl.tensor, before: tl.tuple, now: tl.tuple) -> tl.tensor:
    gate, up = before[0] * reciprocal(now[0]), before[1] * reciprocal(now[1])
    return total * tl.where(tl.arange(0, total.shape[1])[None, :] < total.shape[1] // 2, gate[:, None], up[:, None])


@triton.jit
def _loaded(
    of_rows: tl.tensor, of_gate: tl.tensor, block: int, stride: int, BLOCKS: tl.constexpr, UP: tl.constexpr
) -> tl.tuple:
    """One block's scales of the rows, the gate and up. Past the last block they are 1."""
    live = block < BLOCKS
    return (
        tl.load(of_rows + block * stride, live, 1.0),
        tl.load(of_gate + block, live, 1.0),
        tl.load(of_gate + UP + block, live, 1.0),
    )


@triton.jit
def _units(scales: tl.tuple) -> tl.tuple:
    return tl.maximum(scales[0] * scales[1], LEAST_SCALE), tl.maximum(scales[0] * scales[2], LEAST_SCALE)


@triton.jit
def _finish(
    gate: tl.tensor,
    up: tl.tensor,
    weight: tl.tensor,
    results: tl.tuple,
    place: tl.tensor,
    live: tl.tensor,
    column: int,
    WIDTH: tl.constexpr,
) -> None:
    hidden, scales = results
    active = gate * sigmoid(gate) * up
    target = hidden + place.to(tl.int64)[:, None] * WIDTH + column + tl.arange(0, gate.shape[1])[None, :]
    if scales is None:
        tl.store(target, active * weight[:, None], live[:, None])
    else:
        scale = scale_for(tl.max(tl.abs(active), 1))
        tl.store(target, scaled(active, scale[:, None]), live[:, None])
        tl.store(scales + place.to(tl.int64) * (WIDTH // 128) + column // 128, scale * weight, live)


@triton.jit
def _tile(
    operands: tl.tuple,
    results: tl.tuple,
    tile: tl.tuple,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROMOTE: tl.constexpr,
    ROWS: tl.constexpr,
    EXTRA: tl.constexpr,
) -> None:
    x, x_scales, stride, gate_up, both, gate_up_scales, weights, order = operands
    expert, start, rows, column = tile
    row = tl.arange(0, ROWS)
    choice = tl.load(order + start + row, row < rows, 0)
    weight = tl.load(weights + choice)
    inputs = x + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
    WIDE: tl.constexpr = both is not None and EXTRA == 0
    total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
    gate, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    if EXTRA:
        extra_row = ROWS + tl.arange(0, EXTRA)
        extra_choice = tl.load(order + start + extra_row, extra_row < rows, 0)
        extra_weight = tl.load(weights + extra_choice)
        extra_inputs = x + (extra_choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
        extra_gate, extra_up = tl.zeros([COLUMNS, EXTRA], tl.float32), tl.zeros([COLUMNS, EXTRA], tl.float32)
    if x_scales is not None:
        BLOCKS: tl.constexpr = HIDDEN // 128
        UP: tl.constexpr = WIDTH // 128 * BLOCKS
        of_gate, of_rows = gate_up_scales + expert * 2 * UP + column // 128 * BLOCKS, x_scales + choice // TOP_K
        coming = _loaded(of_rows, of_gate, 0, stride, BLOCKS, UP)
        before = _units(coming)
        if EXTRA:
            of_extra = x_scales + extra_choice // TOP_K
            extra_coming = _loaded(of_extra, of_gate, 0, stride, BLOCKS, UP)
            extra_before = _units(extra_coming)
    for step in range(HIDDEN // DEPTH):
        if x_scales is not None:
            now = _units(coming)
            coming = _loaded(of_rows, of_gate, step + 1, stride, BLOCKS, UP)
            if EXTRA:
                extra_now = _units(extra_coming)
                extra_coming = _loaded(of_extra, of_gate, step + 1, stride, BLOCKS, UP)
        values = tl.load(inputs + step * DEPTH, (row < rows)[:, None], 0.0)
        if WIDE:
            part = tl.reshape(both.load([2 * expert, column, step * DEPTH]), [2 * COLUMNS, DEPTH])
            if x_scales is not None:
                total = _rescaled(total, before, now)
            total = tl.dot(values, tl.trans(part), total)
        else:
            first = gate_up.load([2 * expert * WIDTH + column, step * DEPTH])
            second = gate_up.load([(2 * expert + 1) * WIDTH + column, step * DEPTH])
            if EXTRA:
                extra_values = tl.trans(tl.load(extra_inputs + step * DEPTH, (extra_row < rows)[:, None], 0.0))
            if x_scales is None:
                gate = tl.dot(values, tl.trans(first), gate)
                up = tl.dot(values, tl.trans(second), up)
                if EXTRA:
                    extra_gate = tl.dot(first, extra_values, extra_gate)
                    extra_up = tl.dot(second, extra_values, extra_up)
            elif PROMOTE:
                gate += tl.dot(values, tl.trans(first)) * now[0][:, None]
                up += tl.dot(values, tl.trans(second)) * now[1][:, None]
                if EXTRA:
                    extra_gate += tl.dot(first, extra_values) * extra_now[0][None, :]
                    extra_up += tl.dot(second, extra_values) * extra_now[1][None, :]
            else:
                gate = tl.dot(values, tl.trans(first), gate * (before[0] * reciprocal(now[0]))[:, None])
                up *= (before[1] * reciprocal(now[1]))[:, None]
                if EXTRA:
                    extra_gate *= (extra_before[0] * reciprocal(extra_now[0]))[None, :]
                    extra_up *= (extra_before[1] * reciprocal(extra_now[1]))[None, :]
                up = tl.dot(values, tl.trans(second), up)
                if EXTRA:
                    extra_gate = tl.dot(first, extra_values, extra_gate)
                    extra_up = tl.dot(second, extra_values, extra_up)
        if x_scales is not None:
            before = now
            if EXTRA:
                extra_before = extra_now
    if WIDE:
        gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, COLUMNS]), [0, 2, 1]))
    if x_scales is not None and not PROMOTE:
        gate, up = gate * before[0][:, None], up * before[1][:, None]
        if EXTRA:
            extra_gate, extra_up = extra_gate * extra_before[0][None, :], extra_up * extra_before[1][None, :]
    _finish(gate, up, weight, results, start + row, row < rows, column, WIDTH)
    if EXTRA:
        _finish(
            tl.trans(extra_gate),
            tl.trans(extra_up),
            extra_weight,
            results,
            start + extra_row,
            extra_row < rows,
            column,
            WIDTH,
        )


@triton.jit(do_not_specialize=["tokens", "stride", "most_tiles"])
def layersim_prefill_experts_up(
    x: tl.tensor,
    x_scales: tl.tensor,
    gate_up: tl.tensor,
    both: tl.tensor,
    gate_up_scales: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    tokens: int,
    stride: int,
    most_tiles: int,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXTRA: tl.constexpr,
    LEAST_EXTRA: tl.constexpr,
    PROMOTE: tl.constexpr,
) -> None:
    number = tl.program_id(0) // (WIDTH // COLUMNS)
    entry = tiles + number * 3
    expert, start, rows = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if EXTRA:
        before = tl.load(entry - 3, number > 0, -1)
        after, more = tl.load(entry + 3, number + 1 < most_tiles, -1), tl.load(entry + 5, number + 1 < most_tiles, 0)
        rows = tl.where(
            (before == expert) & (rows <= EXTRA), 0, rows + tl.where((after == expert) & (more <= EXTRA), more, 0)
        )
    if out is not None:
        for piece in range(tl.program_id(0), tl.cdiv(tokens, 8), tl.num_programs(0)):
            start_sum(shared, shared_gate, out, piece, tokens, HIDDEN, 8)
    operands, results = (x, x_scales, stride, gate_up, both, gate_up_scales, weights, order), (hidden, hidden_scales)
    tile = expert, start, rows, tl.program_id(0) % (WIDTH // COLUMNS) * COLUMNS
    if (rows > 0) & (expert < HELD):
        if ROWS > 64 and rows <= 64:
            _tile(operands, results, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, PROMOTE, 64, 0)
        elif EXTRA == 0 or rows <= ROWS:
            _tile(operands, results, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, PROMOTE, ROWS, 0)
        elif LEAST_EXTRA < EXTRA and rows <= ROWS + LEAST_EXTRA:
            _tile(operands, results, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, PROMOTE, ROWS, LEAST_EXTRA)
        else:
            _tile(operands, results, tile, TOP_K, HIDDEN, WIDTH, COLUMNS, DEPTH, PROMOTE, ROWS, EXTRA)


def project_up(
    x: Tensor,
    x_scales: Tensor | None,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    weights: Tensor,
    order: Tensor,
    tiles: Tensor,
    rows: int,
    tiling: Tiling | None = None,
    sums: tuple = (None, None, None),
) -> tuple[Tensor, Tensor | None]:
    """The weighted activations [choices, width], in `order`. In FP8 the weight is a factor of their scales."""
    held, width, size = len(gate_up), gate_up.shape[1] // 2, x.shape[1]
    tiling = tiling or tiling_for(rows, x_scales is not None)
    columns, hidden = dividing(width, most=tiling.columns), x.new_empty(len(order), width)
    scales = None if x_scales is None else x.new_empty(len(order), width // BLOCK, dtype=torch.float32)
    matrix = TensorDescriptor.from_tensor(gate_up.view(-1, size), [columns, tiling.depth])
    both = (
        TensorDescriptor.from_tensor(gate_up.view(2 * held, width, size), [2, columns, tiling.depth])
        if tiling.wide
        else None
    )
    layersim_prefill_experts_up[(len(tiles) * width // columns,)](
        *(x, x_scales, matrix, both, gate_up_scales, weights, order, tiles, hidden, scales, *sums, len(x)),
        *(0 if x_scales is None else x_scales.stride(1), len(tiles)),
        *(
            held,
            weights.shape[1],
            size,
            width,
            rows,
            columns,
            tiling.depth,
            tiling.extra,
            tiling.least_extra,
            tiling.promote,
        ),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return hidden, scales
