"""The gradient of the experts' matrices: for each expert, a product over its own rows."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from layersim.kernels.launch import dividing

SIDE, DEPTH, WARPS = 128, 32, 4
"""An expert has few rows, so the loop is short. Three programs of this size share an SM and hide each other's ends."""
STAGES = 7
"""Triton divides them between the load of the choices and that of their rows, which leaves four buffers for each."""
TILES = 1024
"""The search for the experts' bounds reads this many entries of the table at a time."""


@triton.jit(do_not_specialize=["count"])
def layersim_experts_bounds(tiles: tl.tensor, bounds: tl.tensor, count: int, TILES: tl.constexpr) -> None:
    before = tl.zeros([TILES], tl.int32)
    for first in range(0, count, TILES):
        tile = first + tl.arange(0, TILES)
        expert, rows = tl.load(tiles + tile * 3, tile < count, 0), tl.load(tiles + tile * 3 + 2, tile < count, 0)
        before += tl.where(expert < tl.program_id(0), rows, 0)
    tl.store(bounds + tl.program_id(0), tl.sum(before, 0))


def expert_bounds(tiles: Tensor, held: int) -> Tensor:
    """int32 [held + 1]: where each expert's rows start in the order, and where the last one's end."""
    bounds = tiles.new_empty(held + 1)
    layersim_experts_bounds[(held + 1,)](tiles, bounds, len(tiles), TILES)
    return bounds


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
) -> None:
    parts, across = INNER // PART, HIDDEN // COLUMNS
    expert = tl.program_id(0) // (parts * across)
    first_part, first_column = tl.program_id(0) % parts * PART, tl.program_id(0) // parts % across * COLUMNS
    start = tl.load(bounds + expert)
    rows = tl.load(bounds + expert + 1) - start
    gathered = tokens + first_column + tl.arange(0, COLUMNS)[None, :]
    # An expert without rows takes one step too, which makes its zeros.
    last = tl.maximum(rows - 1, 0) // DEPTH * DEPTH
    # The steps end with the expert's last row, because later rows may be unwritten. Earlier ones meet zeros.
    before = last + DEPTH - rows
    row = tl.arange(0, DEPTH) - before
    total = tl.zeros([COLUMNS, PART] if TRANSPOSED else [PART, COLUMNS], tl.float32)
    for step in range(0, last + 1, DEPTH):
        choice = tl.load(order + start + step + row, (step + row >= 0) & (step + row < rows), 0)
        narrow = source.load([start - before + step, first_part])
        wide = tl.load(gathered + (choice // TOP_K).to(tl.int64)[:, None] * HIDDEN, (step + row >= 0)[:, None], 0.0)
        total = tl.dot(tl.trans(wide), narrow, total) if TRANSPOSED else tl.dot(tl.trans(narrow), wide, total)
    if TRANSPOSED:
        out.store([expert * HIDDEN + first_column, first_part], total.to(tl.bfloat16))
    else:
        out.store([expert * INNER + first_part, first_column], total.to(tl.bfloat16))


def weight_gradient(source: Tensor, tokens: Tensor, order: Tensor, bounds: Tensor, transposed: bool) -> Tensor:
    """Of sorted rows [choices, inner] and tokens [tokens, hidden]: [held, inner, hidden], or its transpose."""
    held, inner, size = len(bounds) - 1, source.shape[1], tokens.shape[1]
    part, columns = dividing(inner, most=SIDE), dividing(size, most=SIDE)
    out = source.new_empty(held, *((size, inner) if transposed else (inner, size)))
    matrices = TensorDescriptor.from_tensor(out.flatten(0, 1), [columns, part] if transposed else [part, columns])
    layersim_experts_weight_gradient[(held * (inner // part) * (size // columns),)](
        *(TensorDescriptor.from_tensor(source, [DEPTH, part]), tokens, order, bounds, matrices),
        *(len(order) // len(tokens), size, inner, transposed, part, columns, DEPTH),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out
