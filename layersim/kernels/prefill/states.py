"""Moves recurrent states between their cache and a scan, in one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require

COLUMNS = 1024


@triton.jit
def layersim_move_states(
    cache: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    continues: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cached, packed = cache + tl.load(slots + sequence).to(tl.int64) * SIZE + column, states + sequence * SIZE + column
    if continues is None:
        tl.store(cached, tl.load(packed, column < SIZE), column < SIZE)
    else:
        tl.store(packed, tl.load(cached, (column < SIZE) & (tl.load(continues + sequence) != 0), 0.0), column < SIZE)


def load_states(cache: Tensor, slots: Tensor, continues: Tensor) -> Tensor:
    """The cache's rows at `slots` in fp32, and zeros where a sequence does not continue."""
    states = cache.new_empty(len(slots), *cache.shape[1:], dtype=torch.float32)
    _move(cache, states, slots, continues)
    return states


def store_states(states: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Some scans keep the key axis first and return a transposed view, which takes one more copy."""
    _move(cache, states.contiguous(), slots, None)


def _move(cache: Tensor, states: Tensor, slots: Tensor, continues: Tensor | None) -> None:
    require("cache", cache, cache.shape, dtype=None, dense=True)
    require("states", states, (len(slots), *cache.shape[1:]), dtype=None, dense=True)
    size = cache.shape[1:].numel()
    layersim_move_states[len(slots), ceil_div(size, COLUMNS)](cache, states, slots, continues, size, COLUMNS)
