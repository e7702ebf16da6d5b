"""The experts' two GEMMs. The first ends with SwiGLU and the routing weight, so its wide result is never stored."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.expert_rows import sorted_rows
from layersim.kernels.launch import require, sizes

MULTIPLE = 64


@dataclass(frozen=True)
class Tiling:
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    span: int = 1
    halves: bool = True


def tilings(choices: int, experts: int, width: int) -> tuple[int, Tiling, Tiling]:
    if choices < 48 * experts:
        return 32, Tiling(64, 128, 4, 3), Tiling(128, 64, 4, 3)
    return 128, Tiling(128, 64, 8, 4), Tiling(256, 64, 8, 3)


@triton.jit
def _up_tile(
    x,
    gate_up,
    weights,
    order,
    hidden,
    expert,
    start,
    rows,
    first_column,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
):
    row, depth, both = tl.arange(0, ROWS), tl.arange(0, DEPTH), tl.arange(0, 2 * COLUMNS)
    choice = tl.load(order + start + row, row < rows, 0)
    weight = tl.load(weights + choice)
    inputs = x + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN + depth[None, :]
    if not TMA:
        channel = both // COLUMNS * WIDTH + first_column + both % COLUMNS
        matrix = gate_up + expert.to(tl.int64) * 2 * WIDTH * HIDDEN + channel[None, :] * HIDDEN + depth[:, None]
    total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
    for step in range(0, HIDDEN, DEPTH):
        if TMA:
            part = tl.trans(tl.reshape(gate_up.load([2 * expert, first_column, step]), [2 * COLUMNS, DEPTH]))
        else:
            part = tl.load(matrix + step)
        total = tl.dot(tl.load(inputs + step), part, total)
    gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, COLUMNS]), [0, 2, 1]))
    target = hidden + (start + row).to(tl.int64)[:, None] * WIDTH + first_column + tl.arange(0, COLUMNS)[None, :]
    tl.store(target, gate * tl.sigmoid(gate) * up * weight[:, None], (row < rows)[:, None])


@triton.jit
def layersim_experts_up(
    x,
    gate_up,
    weights,
    order,
    tiles,
    hidden,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    HALVES: tl.constexpr,
):
    tile = tiles + tl.program_id(0) // (WIDTH // COLUMNS) * 3
    column = tl.program_id(0) % (WIDTH // COLUMNS) * COLUMNS
    expert, start, rows = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if (rows > 0) & (expert < HELD):
        if HALVES and rows <= ROWS // 2:
            _up_tile(
                x,
                gate_up,
                weights,
                order,
                hidden,
                expert,
                start,
                rows,
                column,
                TOP_K,
                HIDDEN,
                WIDTH,
                ROWS // 2,
                COLUMNS,
                DEPTH,
                TMA,
            )
        else:
            _up_tile(
                x,
                gate_up,
                weights,
                order,
                hidden,
                expert,
                start,
                rows,
                column,
                TOP_K,
                HIDDEN,
                WIDTH,
                ROWS,
                COLUMNS,
                DEPTH,
                TMA,
            )


@triton.jit
def _down_tile(
    hidden,
    down,
    order,
    out,
    expert,
    start,
    rows,
    first_column,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    SPAN: tl.constexpr,
):
    row, depth, column = tl.arange(0, ROWS), tl.arange(0, DEPTH), tl.arange(0, COLUMNS)
    choice = tl.load(order + start + row, row < rows, 0)
    inputs = hidden + (start + tl.minimum(row, rows - 1)).to(tl.int64)[:, None] * WIDTH + depth[None, :]
    target = out + choice.to(tl.int64)[:, None] * HIDDEN + first_column + column[None, :]
    if not TMA:
        matrix = down + (expert.to(tl.int64) * HIDDEN + first_column) * WIDTH + column[None, :] * WIDTH + depth[:, None]
    if DEPTH == WIDTH:
        held = tl.load(inputs)
        for turn in range(SPAN):
            if TMA:
                part = tl.trans(down.load([expert * HIDDEN + first_column + turn * COLUMNS, 0]))
            else:
                part = tl.load(matrix + turn * COLUMNS * WIDTH)
            tl.store(target + turn * COLUMNS, tl.dot(held, part), (row < rows)[:, None])
    else:
        for turn in tl.range(SPAN, flatten=True):
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for step in range(0, WIDTH, DEPTH):
                if TMA:
                    part = tl.trans(down.load([expert * HIDDEN + first_column + turn * COLUMNS, step]))
                else:
                    part = tl.load(matrix + turn * COLUMNS * WIDTH + step)
                total = tl.dot(tl.load(inputs + step), part, total)
            tl.store(target + turn * COLUMNS, total, (row < rows)[:, None])


@triton.jit
def layersim_experts_down(
    hidden,
    down,
    order,
    tiles,
    out,
    HELD: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    SPAN: tl.constexpr,
    HALVES: tl.constexpr,
):
    across = HIDDEN // (SPAN * COLUMNS)
    tile, column = tiles + tl.program_id(0) // across * 3, tl.program_id(0) % across * SPAN * COLUMNS
    expert, start, rows = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if expert == HELD:
        row = tl.arange(0, ROWS)
        choice = tl.load(order + start + row, row < rows, 0).to(tl.int64)
        for step in range(0, SPAN * COLUMNS, 64):
            target = out + choice[:, None] * HIDDEN + column + step + tl.arange(0, 64)[None, :]
            tl.store(target, 0.0, (row < rows)[:, None])
    elif rows > 0:
        if HALVES and rows <= ROWS // 2:
            _down_tile(
                hidden,
                down,
                order,
                out,
                expert,
                start,
                rows,
                column,
                HIDDEN,
                WIDTH,
                ROWS // 2,
                COLUMNS,
                DEPTH,
                TMA,
                SPAN,
            )
        else:
            _down_tile(
                hidden, down, order, out, expert, start, rows, column, HIDDEN, WIDTH, ROWS, COLUMNS, DEPTH, TMA, SPAN
            )


def _fitted(most: int, size: int) -> int:
    """The largest power of two up to `most` that divides `size`."""
    return min(most, size & -size)


def project_up(x, gate_up, weights, order, tiles, rows, tiling):
    held, both, size = gate_up.shape
    width = both // 2
    columns, depth = _fitted(tiling.columns, width), _fitted(tiling.depth, size)
    hidden = x.new_empty(len(order), width)
    matrix = (
        TensorDescriptor.from_tensor(gate_up.view(2 * held, width, size), [2, columns, depth])
        if tiling.tma
        else gate_up
    )
    layersim_experts_up[(len(tiles) * width // columns,)](
        x,
        matrix,
        weights,
        order,
        tiles,
        hidden,
        held,
        weights.shape[1],
        size,
        width,
        rows,
        columns,
        depth,
        tiling.tma,
        tiling.halves,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return hidden


def project_down(hidden, down, order, tiles, rows, tiling):
    held, size, width = down.shape
    columns, depth = _fitted(tiling.columns, size), _fitted(tiling.depth, width)
    span = max(span for span in range(1, tiling.span + 1) if size // columns % span == 0)
    out = hidden.new_empty(len(order), size)
    matrix = TensorDescriptor.from_tensor(down.view(-1, width), [columns, depth]) if tiling.tma else down
    layersim_experts_down[(len(tiles) * size // (span * columns),)](
        hidden,
        matrix,
        order,
        tiles,
        out,
        held,
        size,
        width,
        rows,
        columns,
        depth,
        tiling.tma,
        span,
        tiling.halves,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, total: int) -> Tensor:
    """Each token's weighted expert outputs, [tokens, top_k, hidden], with zeros for experts of other ranks.

    gate_up [held, 2 * width, hidden] and down [held, hidden, width] are the experts from number `first` of `total`.
    """
    (held, size, width), (tokens, top_k) = sizes("down", down, 3), sizes("ids", ids, 2)
    if size % MULTIPLE or width % MULTIPLE:
        raise ValueError(f"hidden and width must be multiples of {MULTIPLE}, not {size} and {width}")
    require("x", x, (tokens, size), dense=True)
    require("gate_up", gate_up, (held, 2 * width, size), dense=True)
    require("down", down, (held, size, width), dense=True)
    require("weights", weights, (tokens, top_k), torch.float32, dense=True)
    require("ids", ids, (tokens, top_k), torch.int32, dense=True)
    rows, up_tiling, down_tiling = tilings(tokens * top_k, total, width)
    order, tiles = sorted_rows(ids, first, held, rows)
    hidden = project_up(x, gate_up, weights, order, tiles, rows, up_tiling)
    return project_down(hidden, down, order, tiles, rows, down_tiling).view(tokens, top_k, size)
