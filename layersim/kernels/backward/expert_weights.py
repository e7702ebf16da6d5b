"""The gradient of the experts' matrices: for each expert, a product over its own rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.launch import dividing


class Tiling(NamedTuple):
    inner: int
    columns: int
    depth: int
    span: int
    """Tiles of columns that one program takes in turn."""
    warps: int
    stages: int
    ahead: bool


def tiling_for(inner: int) -> Tiling:
    return Tiling(128, 128, 64, 1, 4, 3, True)


@triton.jit
def layersim_experts_weight_gradient(
    source: tl.tensor,
    tokens: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PART: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    parts, across = INNER // PART, HIDDEN // (SPAN * COLUMNS)
    expert = tl.program_id(0) // (parts * across)
    first_part, first_column = tl.program_id(0) % parts * PART, tl.program_id(0) // parts % across * SPAN * COLUMNS
    start = tl.load(bounds + expert)
    rows, row = tl.load(bounds + expert + 1) - start, tl.arange(0, DEPTH)
    own = source + start.to(tl.int64) * INNER + first_part + tl.arange(0, PART)[None, :]
    gathered = tokens + first_column + tl.arange(0, COLUMNS)[None, :]
    # An expert without rows takes one step too, which writes its zeros.
    last = tl.maximum(rows - 1, 0) // DEPTH * DEPTH
    total = tl.zeros([COLUMNS, PART] if TRANSPOSED else [PART, COLUMNS], tl.float32)
    choice = tl.load(order + start + row, row < rows, 0)
    if SPAN == 1:
        for step in range(0, last + 1, DEPTH):
            if not AHEAD:
                choice = tl.load(order + start + step + row, step + row < rows, 0)
            total = _step(own, gathered, choice, step + row, rows, total, TOP_K, HIDDEN, INNER, TRANSPOSED)
            if AHEAD:
                choice = tl.load(order + start + step + DEPTH + row, step + DEPTH + row < rows, 0)
        _store(out, total, expert, first_part, first_column, HIDDEN, INNER, TRANSPOSED)
    else:
        steps = last // DEPTH + 1
        tl.assume(steps > 0)
        for turn in tl.range(SPAN, flatten=True):
            total = tl.zeros([COLUMNS, PART] if TRANSPOSED else [PART, COLUMNS], tl.float32)
            for index in range(steps):
                at = index * DEPTH + row
                if not AHEAD:
                    choice = tl.load(order + start + at, at < rows, 0)
                total = _step(own, gathered + turn * COLUMNS, choice, at, rows, total, TOP_K, HIDDEN, INNER, TRANSPOSED)
                if AHEAD:
                    following = tl.where(index + 1 < steps, index + 1, 0) * DEPTH + row
                    choice = tl.load(order + start + following, following < rows, 0)
            _store(out, total, expert, first_part, first_column + turn * COLUMNS, HIDDEN, INNER, TRANSPOSED)


@triton.jit
def _step(
    own: tl.tensor,
    gathered: tl.tensor,
    choice: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    total: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    inside = (row < rows)[:, None]
    narrow = tl.load(own + row.to(tl.int64)[:, None] * INNER, inside, 0.0)
    wide = tl.load(gathered + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN, inside, 0.0)
    return tl.dot(tl.trans(wide), narrow, total) if TRANSPOSED else tl.dot(tl.trans(narrow), wide, total)


@triton.jit
def _store(
    out: tl.tensor,
    total: tl.tensor,
    expert: tl.tensor,
    part: tl.tensor,
    column: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    if TRANSPOSED:
        out.store([expert * HIDDEN + column, part], total.to(tl.bfloat16))
    else:
        out.store([expert * INNER + part, column], total.to(tl.bfloat16))


def weight_gradient(source: Tensor, tokens: Tensor, order: Tensor, bounds: Tensor, transposed: bool) -> Tensor:
    """Of sorted rows [choices, inner] and tokens [tokens, hidden]: [held, inner, hidden], or its transpose."""
    held, inner, size = len(bounds) - 1, source.shape[1], tokens.shape[1]
    tiling = tiling_for(inner)
    part, columns = dividing(inner, most=tiling.inner), dividing(size, most=tiling.columns)
    span = next(span for span in range(tiling.span, 0, -1) if size // columns % span == 0)
    out = source.new_empty(held, *((size, inner) if transposed else (inner, size)))
    matrices = TensorDescriptor.from_tensor(out.flatten(0, 1), [columns, part] if transposed else [part, columns])
    layersim_experts_weight_gradient[(held * (inner // part) * (size // (span * columns)),)](
        *(source, tokens, order, bounds, matrices),
        *(len(order) // len(tokens), size, inner, transposed, part, columns, tiling.depth, span, tiling.ahead),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
