"""Depthwise causal convolution and SiLU over packed sequences, with a cache of each one's last inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require, sizes
from layersim.kernels.sigmoid import sigmoid

ROWS, COLUMNS, WARPS = 16, 256, 4
WIDEST = 8
"""The taps are unrolled. With width - 1 <= ROWS, only a sequence's first tile reaches back into the cache."""


@dataclass(frozen=True)
class Tiles:
    """A batch cut into runs of at most ROWS tokens of one sequence. It is the same for every layer."""

    table: Tensor
    """int32 [tiles, 5]: the run's first row, then its sequence's start, end, slot and whether it continues."""
    tokens: int
    slots: int
    """How many rows the cache needs."""

    @staticmethod
    def of(lengths: Sequence[int], slots: Sequence[int], continues: Sequence[bool], device: torch.device) -> "Tiles":
        if len(set(slots)) < len(slots) or min(slots) < 0:
            raise ValueError(f"each sequence needs a slot of its own, from 0 up, not {list(slots)}")
        table, end = list[tuple[int, ...]](), 0
        for length, slot, continued in zip(lengths, slots, continues, strict=True):
            start, end = end, end + length
            table += [(first, start, end, slot, continued) for first in range(start, end, ROWS)]
        return Tiles(torch.tensor(table, dtype=torch.int32, device=device), end, max(slots) + 1)


@triton.jit
def layersim_conv(
    x: tl.tensor,
    weight: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (CHANNELS + COLUMNS - 1) // COLUMNS
    entry = table + tl.program_id(0) // across * 5
    first, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    channel = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = channel < CHANNELS
    state = cache + tl.load(entry + 3).to(tl.int64) * (WIDTH - 1) * CHANNELS + channel
    remembered = inside & (tl.load(entry + 4) != 0)
    source = x + first.to(tl.int64) * STRIDE + channel

    # A thread keeps its channels of every row, so each value is loaded once, and all loads are in flight together.
    rows = ()  # type: tuple
    for back in tl.static_range(WIDTH - 1):
        earlier = tl.load(source + (back - WIDTH + 1) * STRIDE, inside & (first > start), 0.0)
        cached = tl.load(state + back * CHANNELS, remembered & (first == start), 0.0)
        rows += (tl.where(first > start, earlier, cached),)
    for step in tl.static_range(ROWS):
        rows += (tl.load(source + step * STRIDE, inside & (first + step < end), 0.0),)
    # One load of all the taps would have another layout, and every row would pass through shared memory.
    taps = ()  # type: tuple
    for index in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + index, inside, 0.0).to(tl.float32),)

    target = out + first.to(tl.int64) * CHANNELS + channel
    for step in tl.static_range(ROWS):
        total = rows[step].to(tl.float32) * taps[0]
        for index in tl.static_range(1, WIDTH):
            total += rows[step + index].to(tl.float32) * taps[index]
        tl.store(target + step * CHANNELS, total * sigmoid(total), inside & (first + step < end))

    # Programs run in any order, so the one that reads these channels of the state also writes them.
    if first == start:
        for place in tl.static_range(WIDTH - 1):
            last = end - (WIDTH - 1) + place
            fresh = tl.load(x + last.to(tl.int64) * STRIDE + channel, inside & (last >= start), 0.0)
            # A sequence shorter than the state keeps the newest of the old rows, moved up by its length.
            kept = tl.load(state + (place + end - start).to(tl.int64) * CHANNELS, remembered & (last < start), 0.0)
            tl.debug_barrier()
            tl.store(state + place * CHANNELS, tl.where(last >= start, fresh, kept), inside)


def conv(x: Tensor, weight: Tensor, cache: Tensor, tiles: Tiles) -> Tensor:
    """x [tokens, channels] may be a slice; weight is [channels, width]. Updates cache [slots, width - 1, channels]."""
    channels, width = sizes("weight", weight, 2)
    if not 2 <= width <= WIDEST:
        raise ValueError(f"the convolution's width must be from 2 to {WIDEST}, not {width}")
    stride = require("x", x, (tiles.tokens, channels))[0]
    require("weight", weight, (channels, width), dense=True)
    require("cache", cache, (max(len(cache), tiles.slots), width - 1, channels), dense=True)
    out = x.new_empty(tiles.tokens, channels)
    layersim_conv[(len(tiles.table) * ceil_div(channels, COLUMNS),)](
        x, weight, cache, tiles.table, out, stride, channels, width, ROWS, COLUMNS, num_warps=WARPS
    )
    return out
