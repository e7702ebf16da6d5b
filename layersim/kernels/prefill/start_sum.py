"""The first term of a token's sum over its experts: the gated shared expert, or zeros."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require

TOKENS = 1


@triton.jit
def start_sum(
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    piece: int,
    tokens: int,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.cast(piece, tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    parts = ()  # type: tuple
    for first in tl.static_range(0, HIDDEN, 1024):
        column = first + tl.arange(0, 1024)[None, :]
        if shared is not None:
            parts += (tl.load(shared + token * HIDDEN + column, (token < tokens) & (column < HIDDEN)),)
    if shared is not None:
        gate = tl.sigmoid(tl.load(shared_gate + token, token < tokens).to(tl.float32))
    for first in tl.static_range(0, HIDDEN, 1024):
        column = first + tl.arange(0, 1024)[None, :]
        values = 0.0 if shared is None else parts[first // 1024].to(tl.float32) * gate
        tl.store(out + token * HIDDEN + column, values, (token < tokens) & (column < HIDDEN))


@triton.jit(do_not_specialize=["tokens"])
def layersim_start_sum(
    shared: tl.tensor, shared_gate: tl.tensor, out: tl.tensor, tokens: int, HIDDEN: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    # The last tokens go first, because they are the likeliest to be still in the L2 cache.
    start_sum(shared, shared_gate, out, tl.num_programs(0) - 1 - tl.program_id(0), tokens, HIDDEN, TOKENS)


def start_sums(shared: Tensor | None, shared_gate: Tensor | None, out: Tensor) -> None:
    if shared is None or shared_gate is None:
        shared = shared_gate = None
    else:
        require("shared", shared, out.shape, dense=True)
        require("shared_gate", shared_gate, (len(out), 1), dense=True)
    layersim_start_sum[(ceil_div(len(out), TOKENS),)](shared, shared_gate, out, len(out), out.shape[1], TOKENS)
