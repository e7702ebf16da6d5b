"""The sum of a token's experts and its gated shared expert."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require, sizes

COLUMNS = 1024
"""With four warps, one 16-byte load of each expert for every thread."""


@triton.jit
def layersim_moe_sum(
    routed: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    SHARED_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    total = tl.zeros([COLUMNS], tl.float32)
    # Unrolled, so that the loads need not wait for one another.
    for choice in tl.static_range(TOP_K):
        total += tl.load(routed + (token * TOP_K + choice) * HIDDEN + column, inside, 0.0).to(tl.float32)
    if shared is not None:
        gate = tl.load(shared_gate + token * GATE_STRIDE).to(tl.float32)
        total += tl.load(shared + token * SHARED_STRIDE + column, inside, 0.0).to(tl.float32) * tl.sigmoid(gate)
    tl.store(out + token * HIDDEN + column, total, inside)


def moe_sum(routed: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    """Sums routed [tokens, top_k, hidden] and, given both, adds shared * sigmoid(shared_gate [tokens, 1])."""
    tokens, top_k, hidden = shape = sizes("routed", routed, 3)
    require("routed", routed, shape, dense=True)
    if shared is None or shared_gate is None:
        shared, shared_gate, strides = None, None, (0, 0)
    else:
        strides = require("shared", shared, (tokens, hidden))[0], require("shared_gate", shared_gate, (tokens, 1))[0]
    out = routed.new_empty(tokens, hidden)
    programs = tokens * ceil_div(hidden, COLUMNS)
    layersim_moe_sum[(programs,)](routed, shared, shared_gate, out, *strides, top_k, hidden, COLUMNS)
    return out
