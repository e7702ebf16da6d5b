"""Experts that are each read once for up to 16 tokens. A program finds its own tokens, so nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.decode.products import matrix_product, paired_rows, paired_swiglu
from layersim.kernels.decode.tiles import Tile
from layersim.kernels.launch import dividing

SPAN_VALUES = 2**15
"""A program of the second projection reads at least this many weights, to repay the search for its tokens."""


@triton.jit
def _own_expert(
    ids: tl.tensor, tokens: int, first: int, held: int, TOP_K: tl.constexpr, BATCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, each token's choice of it as a place in `ids` or else -1, and how many tokens it serves.

    The grid has a program for each expert or, if those are fewer, for each choice. Then an expert's last choice
    serves all of its tokens, and the others serve none.
    """
    number, by_choice = tl.program_id(1), tokens * TOP_K < held
    wanted = tl.where(by_choice, tl.load(ids + number, by_choice, 0), first + number)
    token, place = tl.arange(0, BATCH)[:, None], tl.arange(0, 8 if TOP_K <= 8 else 16)[None, :]
    choice = token * TOP_K + place
    choices = tl.max(tl.where(tl.load(ids + choice, (token < tokens) & (place < TOP_K), -1) == wanted, choice, -1), 1)
    # A later choice of this expert makes the count negative, and this program then serves no tokens.
    count = tl.sum(tl.where(by_choice & (choices > number), -BATCH, (choices >= 0).to(tl.int32)), 0)
    expert = wanted - first
    return expert.to(tl.int64), choices, tl.where((expert >= 0) & (expert < held), count, 0)


@triton.jit
def _some_choices(choices: tl.tensor, start: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """`TOKENS` of the choices that were made, from number `start` on, and then -1."""
    if choices.shape[0] == TOKENS:
        some = choices
    else:
        number = tl.cumsum((choices >= 0).to(tl.int32), 0) - 1 - start
        some = tl.max(tl.where(number[None, :] == tl.arange(0, TOKENS)[:, None], choices[None, :], -1), 1)
    return some


@triton.jit(do_not_specialize=["tokens", "first", "held"])
def layersim_expert_up(
    x: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    inner: tl.tensor,
    tokens: int,
    first: int,
    held: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, choices, count = _own_expert(ids, tokens, first, held, TOP_K, BATCH)
    rows = gate_up + (expert * 2 * WIDTH + paired_rows(tl.program_id(0), WIDTH, ROWS)) * HIDDEN
    column = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    for start in range(0, count, TOKENS):
        choice = _some_choices(choices, start, TOKENS)
        weight = tl.load(weights + choice, choice >= 0, 0.0)
        products = matrix_product(x + choice // TOP_K * HIDDEN, choice >= 0, rows, HIDDEN, COLUMNS)
        result = paired_swiglu(products) * weight[:, None]
        tl.store(inner + choice[:, None] * WIDTH + column[None, :], result, choice[:, None] >= 0)


@triton.jit(do_not_specialize=["tokens", "first", "held"])
def layersim_expert_down(
    inner: tl.tensor,
    down: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    tokens: int,
    first: int,
    held: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BATCH: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, choices, count = _own_expert(ids, tokens, first, held, TOP_K, BATCH)
    matrix, column = down + expert * HIDDEN * WIDTH, tl.arange(0, COLUMNS)
    for start in range(0, count, TOKENS):
        choice = _some_choices(choices, start, TOKENS)[None, :]
        values = tl.load(inner + choice * WIDTH + column[:, None], (choice >= 0) & (column[:, None] < WIDTH), 0.0)
        for offset in range(0, SPAN, ROWS):
            row = tl.program_id(0) * SPAN + offset + tl.arange(0, ROWS)[:, None]
            tile = tl.load(
                matrix + row * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0, eviction_policy="evict_first"
            )
            tl.store(out + choice * HIDDEN + row, tl.dot(tile, values), choice >= 0)


def by_expert(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, total: int, up: Tile, back: Tile
) -> Tensor:
    (held, hidden, width), (tokens, top_k) = down.shape, ids.shape
    inner = x.new_empty(tokens, top_k, width)
    out = (x.new_empty if held == total else x.new_zeros)(tokens, top_k, hidden)
    batch = 16 if tokens <= 16 else 64 if tokens <= 64 else 256
    groups, span = min(tokens * top_k, held), dividing(hidden, max(SPAN_VALUES // back.columns, 128))
    sizes = tokens, first, held, hidden, width, top_k, batch
    layersim_expert_up[2 * width // up.rows, groups](x, gate_up, weights, ids, inner, *sizes, *up[:3], **up.options)
    layersim_expert_down[hidden // span, groups](inner, down, ids, out, *sizes, span, *back[:3], **back.options)
    return out
