"""What the wrappers of routed experts share: the check of their operands, and the choices sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from layersim.kernels.expert_rows import sorted_rows
from layersim.kernels.launch import require, sizes

MOST_SORTED = 1023


class Choices(NamedTuple):
    """The results of `sorted_rows`. A kernel must skip the tiles whose expert is not among the held ones."""

    order: Tensor
    tiles: Tensor


def sorted_choices(ids: Tensor, first: int, held: int, total: int, rows: int) -> Choices:
    """This rank's experts come first, numbered from 0, in tiles of at most `rows` rows."""
    if held < total <= MOST_SORTED:
        # As one group, the other ranks' choices would all queue on one counter.
        ids, first, held = (ids - first) % total, 0, total
    return Choices(*sorted_rows(ids, first, held, rows))


def require_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    multiple: int,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """gate_up is [held, 2 * width, hidden] and down is [held, hidden, width]. Both sizes are in this `multiple`."""
    (held, hidden, width), (tokens, top_k) = sizes("down", down, 3), sizes("ids", ids, 2)
    if hidden % multiple or width % multiple:
        raise ValueError(f"hidden and width must be multiples of {multiple}, not {hidden} and {width}")
    require("x", x, (tokens, hidden), dtype, dense=True)
    require("gate_up", gate_up, (held, 2 * width, hidden), dtype, dense=True)
    require("down", down, (held, hidden, width), dtype, dense=True)
    require("weights", weights, (tokens, top_k), torch.float32, dense=True)
    require("ids", ids, (tokens, top_k), torch.int32, dense=True)
