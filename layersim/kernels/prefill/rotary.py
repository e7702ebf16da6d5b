"""The norm and the rotation of each head of q and k. The gate stays where it is."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, power_of_two, require, sizes

WIDEST_HEAD = 1024
TILE_ELEMENTS, WARPS = 1024, 1


@triton.jit
def _normed(
    source: tl.tensor,
    weight: tl.tensor,
    inverse: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    values = tl.load(source + column, live, 0.0).to(tl.float32)
    if weight is not None:
        # A load of one row would have another layout, and the values would pass through shared memory.
        factor = tl.load(weight + tl.broadcast_to(column, values.shape), live, 0.0).to(tl.float32)
        values *= inverse * (factor + 1.0 if ZERO_CENTERED else factor)
    return values


@triton.jit
def _turn(
    source: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    column, pair = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PAIRS)[None, :]
    inside, turns = live & (column < DIM), live & (pair < HALF)
    values = tl.load(source + column, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pair, turns).to(tl.float32), tl.load(angles + HALF + pair, turns).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / DIM + eps)
    whole = _normed(source, weight, inverse, column, inside, ZERO_CENTERED)
    first = _normed(source, weight, inverse, pair, turns, ZERO_CENTERED)
    second = _normed(source, weight, inverse, HALF + pair, turns, ZERO_CENTERED)
    tl.store(target + column, whole, inside & (column >= 2 * HALF))
    tl.store(target + pair, first * cos - second * sin, turns)
    tl.store(target + HALF + pair, second * cos + first * sin, turns)


@triton.jit(do_not_specialize=["tokens"])
def layersim_rotary(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    tokens: int,
    eps: float,
    Q_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    head = tl.program_id(0) % (HEADS + KV_HEADS)
    token = (tl.program_id(0) // (HEADS + KV_HEADS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = token < tokens
    angles = table + tl.load(positions + token, live, 0) * (2 * HALF)
    if head < HEADS:
        source, target = q + token * Q_STRIDE + head * Q_HEAD_STRIDE, q_out + (token * HEADS + head) * DIM
        _turn(source, q_weight, target, angles, live, eps, DIM, HALF, COLUMNS, PAIRS, ZERO_CENTERED)
    else:
        own = head - HEADS
        source, target = k + token * K_STRIDE + own * K_HEAD_STRIDE, k_out + (token * KV_HEADS + own) * DIM
        _turn(source, k_weight, target, angles, live, eps, DIM, HALF, COLUMNS, PAIRS, ZERO_CENTERED)


def rotary(
    q_gate: Tensor,
    k: Tensor,
    positions: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    zero_centered: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns contiguous q and k, and the gate as a view if q_gate's heads are twice as wide as k's."""
    (tokens, kv_heads, dim), (_, heads, wide) = sizes("k", k, 3), sizes("q_gate", q_gate, 3)
    turned = sizes("table", table, 2)[1]
    if turned % 2 or not turned <= dim <= WIDEST_HEAD:
        raise ValueError(
            f"a head of at most {WIDEST_HEAD} must rotate an even number of its values, not {turned} of {dim}"
        )
    strides = (
        require("q_gate", q_gate, (tokens, heads, dim if wide == dim else 2 * dim))[:2] + require("k", k, k.shape)[:2]
    )
    require("positions", positions, (tokens,), dtype=None)
    require("table", table, table.shape, dtype=None, dense=True)
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            require(name, weight, (dim,), dtype=None)
    columns, results = power_of_two(dim), (k.new_empty(tokens, heads, dim), k.new_empty(tokens, kv_heads, dim))
    rows = TILE_ELEMENTS // columns
    layersim_rotary[(ceil_div(tokens, rows) * (heads + kv_heads),)](
        *(q_gate, k, positions, table, q_weight, k_weight, *results, tokens, eps),
        *(*strides, heads, kv_heads, dim, turned // 2, rows, columns, power_of_two(turned // 2), zero_centered),
        num_warps=WARPS,
    )
    return *results, None if wide == dim else q_gate[..., dim:]
