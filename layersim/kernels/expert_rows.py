"""Sorts the tokens' choices by expert, and cuts each expert's rows into tiles, without waiting for the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, power_of_two

CHOICES, TILES = 1024, 16
"""Of one program."""
SPACING = 32
"""Each counter has a cache line of its own, so that atomics on different experts do not queue."""


@triton.jit
def _group(ids: tl.tensor, choice: tl.tensor, choices: int, first: int, HELD: tl.constexpr) -> tl.tensor:
    """The expert's number on this rank, or HELD for all those of other ranks."""
    local = tl.load(ids + choice, choice < choices, 0) - first
    return tl.where((local >= 0) & (local < HELD), local, HELD)


@triton.jit(do_not_specialize=["choices", "first"])
def layersim_count_rows(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    choices: int,
    first: int,
    HELD: tl.constexpr,
    SPACING: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    choice = tl.program_id(0) * CHOICES + tl.arange(0, CHOICES)
    group = _group(ids, choice, choices, first, HELD)
    rank = tl.atomic_add(counts + group * SPACING, 1, choice < choices, sem="relaxed")
    tl.store(ranks + choice, rank, choice < choices)


@triton.jit(do_not_specialize=["choices", "first", "most_tiles"])
def layersim_place_rows(
    ids: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    choices: int,
    first: int,
    most_tiles: int,
    HELD: tl.constexpr,
    SPACING: tl.constexpr,
    CHOICES: tl.constexpr,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    groups = tl.arange(0, GROUPS)
    count = tl.load(counts + groups * SPACING, groups <= HELD, 0)
    choice = tl.program_id(0) * CHOICES + tl.arange(0, CHOICES)
    group, rank = _group(ids, choice, choices, first, HELD), tl.load(ranks + choice, choice < choices, 0)
    end = tl.cumsum(count, 0)
    tl.store(order + tl.gather(end - count, group, 0) + rank, choice, choice < choices)

    if tl.program_id(0) * TILES < most_tiles:
        own_tiles = (count + ROWS - 1) // ROWS
        tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
        nth = tile[:, None] - (tl.cumsum(own_tiles, 0) - own_tiles)[None, :]
        mine = (nth >= 0) & (nth < own_tiles[None, :])
        start = tl.sum(tl.where(mine, (end - count)[None, :] + nth * ROWS, 0), 1)
        rows = tl.sum(tl.where(mine, tl.minimum(count[None, :] - nth * ROWS, ROWS), 0), 1)
        tl.store(tiles + tile * 3, tl.sum(tl.where(mine, groups[None, :], 0), 1), tile < most_tiles)
        tl.store(tiles + tile * 3 + 1, start, tile < most_tiles)
        tl.store(tiles + tile * 3 + 2, rows, tile < most_tiles)


def sorted_rows(ids: Tensor, first: int, held: int, rows: int) -> tuple[Tensor, Tensor]:
    """The places in ids [tokens, top_k] by expert, and int32 [tiles, 3]: an expert, its first place and its rows.

    The choices of other ranks come last, under the number `held`. Tiles past the last have no rows.
    """
    choices = ids.numel()
    most_tiles = min(choices, choices // rows + held + 1)
    counts = torch.zeros((held + 1) * SPACING, dtype=torch.int32, device=ids.device)
    ranks, order, tiles = ids.new_empty(choices), ids.new_empty(choices), ids.new_empty(most_tiles, 3)
    programs, constants = ceil_div(choices, CHOICES), (held, SPACING, CHOICES)
    layersim_count_rows[(programs,)](ids, counts, ranks, choices, first, *constants, num_warps=8)
    layersim_place_rows[(max(programs, ceil_div(most_tiles, TILES)),)](
        *(ids, counts, ranks, order, tiles, choices, first, most_tiles),
        *(*constants, TILES, power_of_two(held + 1), rows),
        num_warps=8,
    )
    return order, tiles
