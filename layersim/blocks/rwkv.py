"""The DPLR mixer, with the projections of fla's `RWKV7Attention`."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.recurrent import Recurrent
from layersim.ops.batch import Batch
from layersim.ops.dplr import MIXES
from layersim.spec.models.blocks import DplrSpec


def low_rank(hidden: int, factor: float) -> int:
    """RWKV-7's rule for the inner size of a factored projection."""
    return max(32, round(factor * hidden**0.5 / 32) * 32)


@dataclass
class FirstValues:
    """The values of the first layer, which the later ones blend into their own."""

    owner: Block
    values: Tensor | None = None

    def given(self, block: Block, v: Tensor) -> Tensor:
        """The first layer blends with itself, which changes nothing and keeps all layers' costs alike."""
        if block is self.owner or self.values is None:
            self.values = v
        return self.values


class Rwkv7(Recurrent):
    # Each projection reads another mix of the input.
    reads = "plain"

    def __init__(self, context: BuildContext, name: str, spec: DplrSpec) -> None:
        hidden, heads, new = context.config.hidden, spec.heads, context.parameter
        super().__init__(context, name, (heads, spec.value_dim, spec.key_dim), (hidden,))
        self.spec, self.first = spec, FirstValues(self)
        keys, values, growth = heads * spec.key_dim, heads * spec.value_dim, spec.key_dim / 64
        key_rank, blend_rank, gate_rank = (low_rank(hidden, factor) for factor in (2.5 * growth, 1.7 * growth, 5))
        self.shares = new(MIXES, hidden)
        self.q_proj, self.k_proj, self.v_proj = (self.ops.matrix(width, hidden) for width in (keys, keys, values))
        self.decay_down, self.decay_up, self.decay_bias = new(key_rank, hidden), new(keys, key_rank), new(keys)
        self.rate_down, self.rate_up, self.rate_bias = new(key_rank, hidden), new(keys, key_rank), new(keys)
        self.blend_down, self.blend_up, self.blend_bias = new(blend_rank, hidden), new(values, blend_rank), new(values)
        self.gate_down, self.gate_up = new(gate_rank, hidden), new(values, gate_rank)
        self.k_erase, self.k_rate, self.bonus = (new(heads, spec.key_dim) for _ in range(3))
        self.norm_weight, self.norm_bias = (new(heads, spec.value_dim) for _ in range(2))
        self.out_proj = self.ops.matrix(hidden, values)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.ops

        def heads(source: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return ops.linear(source, weight, bias).view(len(x), self.spec.heads, -1)

        before = ops.token_shift(x, *self.past_caches, batch)
        for_q, for_decay, for_k, for_v, for_rate, for_gate = ops.token_mix(x, before, self.shares)
        q, k, v = heads(for_q, self.q_proj), heads(for_k, self.k_proj), heads(for_v, self.v_proj)
        decay, gate = ops.squash(ops.linear(for_decay, self.decay_down), ops.linear(for_gate, self.gate_down))
        decay, gate = heads(decay, self.decay_up, self.decay_bias), heads(gate, self.gate_up)
        rate = heads(ops.linear(for_rate, self.rate_down), self.rate_up, self.rate_bias)
        blend = heads(ops.linear(for_v, self.blend_down), self.blend_up, self.blend_bias)
        first_v = self.first.given(self, v)
        k, v, a, b, log_decay = ops.dplr_inputs(k, decay, rate, v, first_v, blend, self.k_erase, self.k_rate)
        mixed = self.scan("dplr", (q, k, v, a, b, log_decay), batch, True)
        eps = self.spec.key_dim * self.context.config.norm.eps
        gated = ops.dplr_norm(mixed, v, gate, q, k, self.bonus, self.norm_weight, self.norm_bias, eps)
        return ops.linear(gated, self.out_proj)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.shares.uniform_(0, 1, generator=generator)
        self.decay_bias.uniform_(-6, 0.5, generator=generator)
        for weight in (self.k_erase, self.k_rate, self.norm_weight):
            weight.fill_(1)


def share_first_values(blocks: Iterable[Block]) -> None:
    """Makes the layers of equal sizes share the first such layer's values."""
    firsts: dict[DplrSpec, FirstValues] = {}
    for block in blocks:
        if isinstance(block, Rwkv7):
            block.first = firsts.setdefault(block.spec, block.first)
