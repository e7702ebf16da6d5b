"""The causal convolution and SiLU without a cache, in both passes. It can also split off q and k and normalise them.

A program is one warp. It walks down a run of tokens with a block of channels, and keeps the last rows in registers.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels import gdn_inputs
from layersim.kernels.backward.partial_sums import new_partials, summed
from layersim.kernels.launch import ceil_div, require, sizes
from layersim.kernels.sigmoid import sigmoid

COLUMNS, WIDEST = 128, 4
L2_EPS = tl.constexpr(gdn_inputs.L2_EPS)
FORWARD_ROWS, BACKWARD_ROWS = 8, 45
"""The tokens of a run. The backward pass also goes through the width - 1 rows that follow it."""
FORWARD_GROUP, BACKWARD_GROUP = 8, 4
"""The rows whose loads are in flight together."""


class Runs(NamedTuple):
    """For each pass, int32 [runs, 3]: a run's first row, and its sequence's start and end."""

    forward: Tensor
    backward: Tensor
    tokens: int

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Runs":
        def table(rows: int) -> Tensor:
            spans = zip(accumulate(lengths, initial=0), accumulate(lengths), strict=False)
            runs = [(first, start, end) for start, end in spans for first in range(start, end, rows)]
            return torch.tensor(runs, dtype=torch.int32, device=device)

        return Runs(table(FORWARD_ROWS), table(BACKWARD_ROWS), sum(lengths))


@triton.jit
def _rows(
    source: tl.tensor, first: tl.tensor, span: tl.tuple, inside: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """COUNT rows from `first` on, with zeros outside the span."""
    source += tl.cast(first, tl.int64) * STRIDE
    rows = ()  # type: tuple
    for step in tl.static_range(COUNT):
        rows += (tl.load(source + step * STRIDE, inside & (first + step >= span[0]) & (first + step < span[1]), 0.0),)
    return rows


@triton.jit
def _taps(weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The taps, and then the bias."""
    taps = ()  # type: tuple
    for index in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + index, inside, 0.0).to(tl.float32),)
    taps += (0.0 if bias is None else tl.load(bias + channel, inside, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _mixed(rows: tl.tuple, taps: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    total = taps[len(taps) - 1]
    for index in tl.static_range(len(taps) - 1):
        total += rows[FIRST + index].to(tl.float32) * taps[index]
    return total


@triton.jit
def _forward(
    x: tl.tensor,
    taps: tl.tuple,
    out: tl.tensor,
    run: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    NORMED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    first, span = tl.load(run), (tl.load(run + 1), tl.load(run + 2))
    earlier = _rows(x, first - (WIDTH - 1), span, inside, STRIDE, WIDTH - 1)
    for row in range(first, tl.minimum(first + ROWS, span[1]), GROUP):
        rows = earlier + _rows(x, row, span, inside, STRIDE, GROUP)
        target = out + tl.cast(row, tl.int64) * OUT_STRIDE
        for step in tl.static_range(GROUP):
            values = _mixed(rows, taps, step)
            values *= sigmoid(values)
            if NORMED:
                values *= tl.rsqrt(tl.sum(values * values, 0) + L2_EPS)
            tl.store(target + step * OUT_STRIDE, values, inside & (row + step < span[1]))
        earlier = rows[GROUP:]


@triton.jit
def _backward(
    x: tl.tensor,
    taps: tl.tuple,
    d_out: tl.tensor,
    d_x: tl.tensor,
    run: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORMED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Returns the run's share of the gradients of the taps and the bias."""
    first, span = tl.load(run), (tl.load(run + 1), tl.load(run + 2))
    end, earlier = tl.minimum(first + ROWS, span[1]), _rows(x, first - (WIDTH - 1), span, inside, STRIDE, WIDTH - 1)
    d_earlier, sums = (tl.zeros_like(taps[0]),) * (WIDTH - 1), (tl.zeros_like(taps[0]),) * (WIDTH + 1)
    for row in range(first, end + WIDTH - 1, GROUP):
        rows = earlier + _rows(x, row, span, inside, STRIDE, GROUP)
        incoming, d_mixed = _rows(d_out, row, span, inside, OUT_STRIDE, GROUP), d_earlier
        target = d_x + tl.cast(row - (WIDTH - 1), tl.int64) * CHANNELS
        for step in tl.static_range(GROUP):
            mixed, gradient = _mixed(rows, taps, step), incoming[step].to(tl.float32)
            opened = sigmoid(mixed)
            silu = mixed * opened
            if NORMED:
                scale = tl.rsqrt(tl.sum(silu * silu, 0) + L2_EPS)
                gradient = (gradient - silu * (tl.sum(gradient * silu, 0) * scale * scale)) * scale
            gradient *= opened + silu * (1.0 - opened)
            d_mixed += (gradient,)
            # This completes the gradient of the oldest row that the result read.
            total, own = tl.zeros_like(gradient), tl.where(row + step < end, gradient, 0.0)
            updated = ()  # type: tuple
            for index in tl.static_range(WIDTH):
                total += d_mixed[step + WIDTH - 1 - index] * taps[index]
                updated += (sums[index] + own * rows[step + index].to(tl.float32),)
            updated += (sums[WIDTH] + own,)
            sums, oldest = updated, row + step - (WIDTH - 1)
            tl.store(target + step * CHANNELS, total, inside & (oldest >= first) & (oldest < end))
        earlier, d_earlier = rows[GROUP:], d_mixed[GROUP:]
    return sums


@triton.jit
def _block(
    runs: tl.tensor, outs: tl.tuple, CHANNELS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A program's run and channels, whether those are of q or k, and their places in their result's first row."""
    across = (CHANNELS + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) % across * COLUMNS
    out = outs[len(outs) - 1] - 2 * KEYS
    if KEYS > 0:
        if first < KEYS:
            out = outs[0]
        elif first < 2 * KEYS:
            out = outs[1] - KEYS
    channel = first + tl.arange(0, COLUMNS)
    return runs + tl.program_id(0) // across * 3, channel, first < 2 * KEYS, out + channel


@triton.jit
def layersim_train_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    runs: tl.tensor,
    outs: tl.tuple,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    run, channel, normed, out = _block(runs, outs, CHANNELS, KEYS, COLUMNS)
    inside = channel < CHANNELS
    taps = _taps(weight, bias, channel, inside, WIDTH)
    if KEYS > 0 and normed:
        _forward(x + channel, taps, out, run, inside, STRIDE, KEYS, True, WIDTH, ROWS, GROUP)
    else:
        _forward(x + channel, taps, out, run, inside, STRIDE, CHANNELS - 2 * KEYS, False, WIDTH, ROWS, GROUP)


@triton.jit
def layersim_train_conv_backward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    runs: tl.tensor,
    d_outs: tl.tuple,
    d_x: tl.tensor,
    partials: tl.tensor,
    bias_partials: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    run, channel, normed, d_out = _block(runs, d_outs, CHANNELS, KEYS, COLUMNS)
    x, d_x, inside = x + channel, d_x + channel, channel < CHANNELS
    taps = _taps(weight, bias, channel, inside, WIDTH)
    if KEYS > 0 and normed:
        sums = _backward(x, taps, d_out, d_x, run, inside, STRIDE, KEYS, CHANNELS, True, WIDTH, ROWS, GROUP)
    else:
        sums = _backward(
            x, taps, d_out, d_x, run, inside, STRIDE, CHANNELS - 2 * KEYS, CHANNELS, False, WIDTH, ROWS, GROUP
        )
    place = (tl.program_id(0) // tl.cdiv(CHANNELS, COLUMNS)).to(tl.int64) * CHANNELS
    for index in tl.static_range(WIDTH):
        tl.store(partials + place * WIDTH + index * CHANNELS + channel, sums[index], inside)
    if bias is not None:
        tl.store(bias_partials + place + channel, sums[WIDTH], inside)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        x, weight, bias, runs, keys, columns = args
        channels, width = weight.shape
        ctx.save_for_backward(x, weight, bias)
        ctx.runs, ctx.across = runs.backward, ceil_div(channels, columns)
        ctx.constants = x.stride(0), channels, keys, width, columns
        outs = tuple(x.new_empty(len(x), size) for size in (keys, keys, channels - 2 * keys) if size)
        layersim_train_conv[(len(runs.forward) * ctx.across,)](
            x, weight, bias, runs.forward, outs, *ctx.constants, FORWARD_ROWS, FORWARD_GROUP, num_warps=1
        )
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        d_x, partials = x.new_empty(x.shape), new_partials(len(ctx.runs), weight)
        bias_partials = None if bias is None else new_partials(len(ctx.runs), bias)
        layersim_train_conv_backward[(len(ctx.runs) * ctx.across,)](
            *(x, weight, bias, ctx.runs, tuple(each.contiguous() for each in d_outs), d_x, partials, bias_partials),
            *(*ctx.constants, BACKWARD_ROWS, BACKWARD_GROUP),
            num_warps=1,
        )
        d_bias = None if bias_partials is None else summed(bias_partials, bias)
        return d_x, summed(partials, weight), d_bias, None, None, None


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, runs: Runs) -> None:
    channels, width = sizes("weight", weight, 2)
    if not 2 <= width <= WIDEST:
        raise ValueError(f"the convolution's width must be from 2 to {WIDEST}, not {width}")
    require("x", x, (runs.tokens, channels))
    require("weight", weight, (channels, width), dense=True)
    if bias is not None:
        require("bias", bias, (channels,))


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, runs: Runs) -> Tensor:
    """x [tokens, channels] may be a slice of wider rows; weight is [channels, width]."""
    _check(x, weight, bias, runs)
    return _Conv.apply(x, weight, bias, runs, 0, COLUMNS)[0]


def conv_heads(
    x: Tensor, weight: Tensor, bias: Tensor | None, runs: Runs, key_heads: int, key_dim: int
) -> tuple[Tensor, ...]:
    """`conv`'s result as contiguous q, k and v, each [tokens, its channels]. The heads of q and k are L2-normalised."""
    _check(x, weight, bias, runs)
    if key_dim & (key_dim - 1) or not 0 < 2 * key_heads * key_dim < len(weight):
        raise ValueError(
            f"{len(weight)} channels must hold v and 2 x {key_heads} heads of a power of two, not {key_dim}"
        )
    return _Conv.apply(x, weight, bias, runs, key_heads * key_dim, key_dim)
