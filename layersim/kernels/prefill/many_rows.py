"""Routed experts in bf16 and their sum. Narrow experts with many rows use the warp-specialised kernels."""

from torch import Tensor

from layersim.kernels.expert_choices import require_experts, sorted_choices
from layersim.kernels.prefill import experts
from layersim.kernels.prefill.queued_down import queued_down
from layersim.kernels.prefill.queued_up import queued_up
from layersim.kernels.prefill.start_sum import start_sum

WIDTHS, MANY_ROWS, ROWS = (128, 256), 48, 256
"""Those kernels serve experts of these `WIDTHS` that get at least `MANY_ROWS` on average, in tiles of `ROWS`."""
STRIP = 512
"""The columns that all experts finish before the next, so that their sums stay in the L2 cache."""


def summed_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    first: int,
    total: int,
    shared: Tensor | None,
    shared_gate: Tensor | None,
) -> Tensor:
    held, size, width = down.shape
    if width not in WIDTHS or ids.numel() < MANY_ROWS * total:
        unscaled = (x, None), (gate_up, None), (down, None)
        return experts.summed_experts(*unscaled, weights, ids, first, total, shared, shared_gate)
    require_experts(x, gate_up, down, weights, ids, 64)
    choices = sorted_choices(ids, first, held, total, ROWS)
    counters = ids.new_zeros(2, 4)  # a row is 16 bytes, which keeps each aligned
    hidden = queued_up(x, gate_up, weights, *choices, ROWS, counters[0])
    out = (
        x.new_zeros(x.shape) if shared is None or shared_gate is None else start_sum(shared, shared_gate, len(x), size)
    )
    queued_down(hidden, down, *choices, counters[-1], STRIP, out)
    return out
