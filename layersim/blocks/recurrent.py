"""What the mixers with a recurrent state share: their caches, and the first values of their gates."""

import math
from typing import Any

import torch
from torch import Tensor

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.ranks import mixers
from layersim.ops.batch import Batch, Layout
from layersim.ops.exchanges.context import SplitBatch

CONV_STD = 0.3
STATE_DTYPES = {"fp32": torch.float32, "bf16": None}
"""None stands for the dtype of the activations."""


class Recurrent(Block):
    """`state_size` is one sequence's state, and `past_sizes` are the inputs that it keeps from earlier tokens."""

    state_dtype: torch.dtype | None = torch.float32

    def __init__(
        self, context: BuildContext, name: str, state_size: tuple[int, ...], *past_sizes: tuple[int, ...]
    ) -> None:
        super().__init__(context, name)
        self.state_size, self.past_sizes = state_size, past_sizes

    def conv(self, x: Tensor, weight: Tensor, cache: Tensor, batch: Batch, *bias: Tensor) -> Tensor:
        if isinstance(batch, SplitBatch):
            return mixers.conv(self.ops, x, weight, batch, *bias)
        return (self.ops.conv_decode if batch.decodes else self.ops.conv)(x, weight, cache, batch, *bias)

    def scan(self, op: str, inputs: tuple[Tensor, ...], batch: Batch, *settings: Any) -> Tensor:
        """Runs `op` from the cached states, and caches those that it ends with."""
        if isinstance(batch, SplitBatch):
            return mixers.scan(self.ops, op, inputs, self.state_cache, batch, *settings)
        mixed, state = self.ops.call(op, *inputs, self.ops.state_load(self.state_cache, batch), batch, *settings)
        return self.ops.state_store(mixed, state, self.state_cache, batch)

    def allocate(self, layout: Layout) -> None:
        self.state_cache = self.context.empty(layout.state_slots, *self.state_size, dtype=self.state_dtype)
        sizes = ((rows + layout.drafts, *rest) for rows, *rest in self.past_sizes)
        self.past_caches = [self.context.empty(layout.state_slots, *size) for size in sizes]

    def fill(self) -> None:
        for cache in (*self.past_caches, self.state_cache):
            cache.zero_()

    def caches(self) -> dict[str, list[Tensor]]:
        return {"state": [cache[1:] for cache in (*self.past_caches, self.state_cache)]}


def initialise_decay(a_log: Tensor, dt_bias: Tensor, generator: torch.Generator) -> None:
    """As Mamba2 does: rates from 1 to 16, and steps from 0.001 to 0.1 after the softplus."""
    a_log.uniform_(1, 16, generator=generator).log_()
    log_step = torch.empty_like(dt_bias, dtype=torch.float32)
    dt_bias.copy_(log_step.uniform_(math.log(1e-3), math.log(0.1), generator=generator).exp().expm1().log())
