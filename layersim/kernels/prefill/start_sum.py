"""The first term of a token's sum over its experts: the gated shared expert."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require

COLUMNS = 1024


@triton.jit
def layersim_start_sum(
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pieces = ()  # type: tuple
    for piece in tl.static_range(PIECES):
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        pieces += (tl.load(shared + token * HIDDEN + column, column < HIDDEN),)
    gate = tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
    for piece in tl.static_range(PIECES):
        column = piece * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(out + token * HIDDEN + column, pieces[piece].to(tl.float32) * gate, column < HIDDEN)


def start_sum(shared: Tensor, shared_gate: Tensor, tokens: int, hidden: int) -> Tensor:
    require("shared", shared, (tokens, hidden), dense=True)
    require("shared_gate", shared_gate, (tokens, 1), dense=True)
    out = shared.new_empty(tokens, hidden)
    layersim_start_sum[(tokens,)](shared, shared_gate, out, hidden, COLUMNS, ceil_div(hidden, COLUMNS))
    return out
