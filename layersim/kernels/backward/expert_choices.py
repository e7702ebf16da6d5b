"""The tokens' choices, sorted by expert once for all six GEMMs of both passes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.expert_rows import sorted_rows

ROWS = 128
"""Of a tile."""
TILES = 1024


class Choices(NamedTuple):
    """`sorted_rows`'s results."""

    order: Tensor
    tiles: Tensor


def sorted_choices(ids: Tensor, first: int, held: int) -> Choices:
    return Choices(*sorted_rows(ids, first, held, ROWS))


@triton.jit(do_not_specialize=["count"])
def layersim_experts_bounds(tiles: tl.tensor, bounds: tl.tensor, count: int, TILES: tl.constexpr) -> None:
    before = tl.zeros([TILES], tl.int32)
    for first in range(0, count, TILES):
        tile = first + tl.arange(0, TILES)
        expert, rows = tl.load(tiles + tile * 3, tile < count, 0), tl.load(tiles + tile * 3 + 2, tile < count, 0)
        before += tl.where(expert < tl.program_id(0), rows, 0)
    tl.store(bounds + tl.program_id(0), tl.sum(before, 0))


def expert_bounds(choices: Choices, held: int) -> Tensor:
    """int32 [held + 1]: where each expert's rows start in the order, and where the last one's end."""
    bounds = choices.tiles.new_empty(held + 1)
    layersim_experts_bounds[(held + 1,)](choices.tiles, bounds, len(choices.tiles), TILES)
    return bounds
