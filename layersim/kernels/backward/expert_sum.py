"""The sum of a token's rows from this rank's experts, and the gradient of the shared expert's gate."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, whole_row
from layersim.kernels.sigmoid import sigmoid

COLUMNS = 1024


@triton.jit(do_not_specialize=["first"])
def layersim_experts_sum(
    routed: tl.tensor,
    ids: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    first: int,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (HIDDEN + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    total = tl.zeros([COLUMNS], tl.float32)
    if shared is not None:
        total = tl.load(shared + token * HIDDEN + column, inside, 0.0).to(tl.float32)
    if shared_gate is not None:
        total *= sigmoid(tl.load(shared_gate + token).to(tl.float32))
    for choice in tl.static_range(TOP_K):
        local = tl.load(ids + token * TOP_K + choice) - first
        written = inside & (local >= 0) & (local < HELD)
        total += tl.load(routed + (token * TOP_K + choice) * HIDDEN + column, written, 0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, inside)


def sum_rows(
    routed: Tensor, ids: Tensor, first: int, held: int, shared: Tensor | None = None, shared_gate: Tensor | None = None
) -> Tensor:
    """From routed [tokens * top_k, hidden] to [tokens, hidden]. The rows of other ranks' experts are not read."""
    (tokens, top_k), hidden = ids.shape, routed.shape[1]
    out = routed.new_empty(tokens, hidden)
    layersim_experts_sum[(tokens * ceil_div(hidden, COLUMNS),)](
        routed, ids, shared, shared_gate, out, first, held, top_k, hidden, COLUMNS
    )
    return out


@triton.jit
def layersim_shared_gate_backward(
    d_out: tl.tensor,
    shared: tl.tensor,
    gate: tl.tensor,
    d_shared: tl.tensor,
    d_gate: tl.tensor,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    incoming = tl.load(d_out + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    values = tl.load(shared + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    opened = sigmoid(tl.load(gate + token).to(tl.float32))
    tl.store(d_shared + token * HIDDEN + column, incoming * opened, column < HIDDEN)
    tl.store(d_gate + token, tl.sum(incoming * values, 0) * opened * (1.0 - opened))


def shared_gate_backward(d_out: Tensor, shared: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of shared [tokens, hidden] and gate [tokens, 1], from that of shared * sigmoid(gate)."""
    d_shared, d_gate = shared.new_empty(shared.shape), gate.new_empty(gate.shape)
    columns, warps = whole_row(shared.shape[1])
    layersim_shared_gate_backward[(len(shared),)](
        d_out, shared, gate, d_shared, d_gate, shared.shape[1], columns, num_warps=warps
    )
    return d_shared, d_gate
