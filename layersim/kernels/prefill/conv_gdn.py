"""The causal convolution and the gated delta rule's inputs in one pass, which moves half the bytes of the two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.conv import ROWS, WIDEST, Tiles
from layersim.kernels.gates import store_gates
from layersim.kernels.gdn_inputs import L2_EPS
from layersim.kernels.launch import power_of_two, require, sizes
from layersim.kernels.sigmoid import sigmoid

PARTS = 2
"""Programs that share the rows of one of `conv`'s tiles. Fewer rows need fewer registers."""
DIMS = (32, 64, 128, 256)
"""One warp holds a whole head, so that the L2 norm's sum needs no shared memory."""


@triton.jit
def _convolve(
    rows: tl.tuple,
    taps: tl.tuple,
    target: tl.tensor,
    tokens: int,
    eps: float | None,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    for step in tl.static_range(ROWS):
        total = rows[step].to(tl.float32) * taps[0]
        for index in tl.static_range(1, len(taps)):
            total += rows[step + index].to(tl.float32) * taps[index]
        out = total * sigmoid(total)
        if eps is not None:
            out *= tl.rsqrt(tl.sum(out * out) + eps)
        tl.store(target + step * STRIDE, out, step < tokens)


@triton.jit
def layersim_conv_gdn_inputs(
    x: tl.tensor,
    weight: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    # Each part has a program for every head of q, k and v, and one more for the gates.
    HEADS: tl.constexpr = 2 * KEY_HEADS + VALUE_HEADS
    head, part = tl.program_id(0) % (HEADS + 1), tl.program_id(0) // (HEADS + 1)
    entry = table + part // PARTS * 5
    first, start, end = tl.load(entry) + part % PARTS * ROWS, tl.load(entry + 1), tl.load(entry + 2)
    if first >= end:
        return
    if head == HEADS:
        store_gates((ba, a_log, dt_bias), log_decay, beta, first, end, BA_STRIDE, VALUE_HEADS, ROWS, GATE_COLUMNS)
        return
    column, row = tl.arange(0, DIM), first.to(tl.int64)
    channel = head * DIM + column
    source = x + row * STRIDE + channel
    state = cache + tl.load(entry + 3).to(tl.int64) * (WIDTH - 1) * HEADS * DIM + channel
    continues = tl.load(entry + 4) != 0

    # The rows, the taps and the cache are handled as in conv.py.
    rows = ()  # type: tuple
    for back in tl.static_range(WIDTH - 1):
        earlier = tl.load(source + (back - WIDTH + 1) * STRIDE, first > start, 0.0)
        cached = tl.load(state + back * HEADS * DIM, continues & (first == start), 0.0)
        rows += (tl.where(first > start, earlier, cached),)
    for step in tl.static_range(ROWS):
        rows += (tl.load(source + step * STRIDE, first + step < end, 0.0),)
    taps = ()  # type: tuple
    for index in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + index).to(tl.float32),)

    if head < 2 * KEY_HEADS:
        keys = (q if head < KEY_HEADS else k) + (row * KEY_HEADS + head % KEY_HEADS) * DIM + column
        _convolve(rows, taps, keys, end - first, eps, KEY_HEADS * DIM, ROWS)
    else:
        values = v + (row * VALUE_HEADS + head - 2 * KEY_HEADS) * DIM + column
        _convolve(rows, taps, values, end - first, None, VALUE_HEADS * DIM, ROWS)

    if first == start:
        for place in tl.static_range(WIDTH - 1):
            last = (end - (WIDTH - 1) + place).to(tl.int64)
            fresh = tl.load(x + last * STRIDE + channel, last >= start, 0.0)
            kept = tl.load(state + (last - start + WIDTH - 1) * HEADS * DIM, continues & (last < start), 0.0)
            tl.debug_barrier()
            tl.store(state + place * HEADS * DIM, tl.where(last >= start, fresh, kept))


def conv_gdn_inputs(
    x: Tensor,
    weight: Tensor,
    cache: Tensor,
    tiles: Tiles,
    ba: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    dim: int,
) -> tuple[Tensor, ...]:
    """`conv` and then `gdn_inputs`, for keys and values that both have heads of `dim`."""
    (heads,), width, tokens = sizes("a_log", a_log, 1), sizes("weight", weight, 2)[1], tiles.tokens
    if not 2 <= width <= WIDEST or dim not in DIMS:
        raise ValueError(f"the width must be from 2 to {WIDEST} and a head one of {DIMS}, not {width} and {dim}")
    channels = (2 * key_heads + heads) * dim
    strides = require("x", x, (tokens, channels))[0], require("ba", ba, (tokens, 2 * heads))[0]
    require("weight", weight, (channels, width), dense=True)
    require("cache", cache, (max(len(cache), tiles.slots), width - 1, channels), dense=True)
    require("a_log", a_log, (heads,), dtype=None)
    require("dt_bias", dt_bias, (heads,), dtype=None)
    results = (
        *(x.new_empty(tokens, count, dim) for count in (key_heads, key_heads, heads)),
        *(x.new_empty(tokens, heads, dtype=torch.float32) for _ in range(2)),
    )
    layersim_conv_gdn_inputs[(len(tiles.table) * PARTS * (channels // dim + 1),)](
        *(x, weight, cache, tiles.table, ba, a_log, dt_bias, *results, L2_EPS),
        *(*strides, key_heads, heads, dim, width, power_of_two(heads), ROWS // PARTS, PARTS),
        num_warps=1,
    )
    return results
