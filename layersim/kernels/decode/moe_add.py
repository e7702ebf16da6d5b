"""The sum of a token's experts and its shared expert, whose gate has been applied."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require, sizes

COLUMNS = 256


@triton.jit
def layersim_moe_add(
    routed: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    SHARED_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    total = tl.load(shared + token * SHARED_STRIDE + column, inside, 0.0).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(routed + (token * TOP_K + choice) * HIDDEN + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, inside)


def moe_add(routed: Tensor, shared: Tensor) -> Tensor:
    """Sums routed [tokens, top_k, hidden] and adds shared [tokens, hidden]."""
    tokens, top_k, hidden = shape = sizes("routed", routed, 3)
    require("routed", routed, shape, dense=True)
    stride = require("shared", shared, (tokens, hidden))[0]
    out = routed.new_empty(tokens, hidden)
    layersim_moe_add[tokens, ceil_div(hidden, COLUMNS)](routed, shared, out, stride, top_k, hidden, COLUMNS)
    return out
