import math

import torch
from torch import Tensor

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.recurrent import STATE_DTYPES
from layersim.ops.batch import Batch, Layout
from layersim.spec.models.blocks import GdnSpec

NO_DECAY_A_LOG = -40.0


class GatedDeltaNet(Block):
    reads = "both"

    def __init__(self, context: BuildContext, name: str, spec: GdnSpec) -> None:
        super().__init__(context, name)
        self.spec, hidden = spec, context.config.hidden
        values = spec.value_heads * spec.value_dim
        self.widths = [2 * spec.key_heads * spec.key_dim + values, values]
        self.in_proj_qkvz = self.ops.matrix(sum(self.widths), hidden)
        self.in_proj_ba = context.parameter(2 * spec.value_heads, hidden)
        self.conv_weight = context.parameter(self.widths[0], spec.conv_width)
        self.a_log = context.parameter(spec.value_heads, dtype=torch.float32)
        self.dt_bias = context.parameter(spec.value_heads)
        self.norm_weight = context.parameter(spec.value_dim)
        self.out_proj = self.ops.matrix(hidden, values)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        qkv, z = ops.linear(x, self.in_proj_qkvz).split(self.widths, dim=1)
        ba = ops.linear(x, self.in_proj_ba)
        qkv = ops.conv(qkv, self.conv_weight, self.conv_cache, batch)
        q, k, v, log_decay, beta = ops.gdn_inputs(qkv, ba, self.a_log, self.dt_bias, spec.key_heads, spec.key_dim)
        del qkv
        mixed, state = ops.gdn(q, k, v, log_decay, beta, ops.state_load(self.state_cache, batch), batch)
        mixed = ops.state_store(mixed, state, self.state_cache, batch)
        gated = ops.gated_norm(mixed, z.view(mixed.shape), self.norm_weight, self.context.config.norm.eps)
        return ops.linear(gated, self.out_proj)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.conv_weight.normal_(0, 0.3, generator=generator)
        self.norm_weight.fill_(1)
        self.drawn_a_log = torch.empty_like(self.a_log).uniform_(0.01, 16, generator=generator).log_()
        self.revalue()

    def revalue(self) -> None:
        gates = self.context.values.gates
        if gates == "init":
            self.a_log.copy_(self.drawn_a_log)
            self.dt_bias.fill_(-4)
            return
        # With these, log_decay is logsigmoid(-a) / 16, as in FlashQLA's benchmark.
        self.a_log.fill_(-math.log(16))
        self.dt_bias.zero_()
        heads = self.spec.value_heads
        self.a_log[: {"decaying": 0, "mixed": -(-heads // 4), "none": heads}[gates]].fill_(NO_DECAY_A_LOG)

    def allocate(self, layout: Layout) -> None:
        spec, slots = self.spec, layout.state_slots
        self.conv_cache = self.context.empty(slots, spec.conv_width - 1, self.widths[0])
        state = spec.value_heads, spec.value_dim, spec.key_dim
        self.state_cache = self.context.empty(slots, *state, dtype=STATE_DTYPES[spec.state_dtype])

    def fill(self) -> None:
        self.conv_cache.zero_()
        self.state_cache.zero_()

    def caches(self) -> dict[str, list[Tensor]]:
        return {"state": [self.conv_cache[1:], self.state_cache[1:]]}
