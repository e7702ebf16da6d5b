import math

import torch
from torch import Tensor

from layersim.blocks.base import BuildContext
from layersim.blocks.recurrent import CONV_STD, STATE_DTYPES, Recurrent
from layersim.ops.batch import Batch
from layersim.ops.gdn import lasting_heads
from layersim.spec.models.blocks import GdnSpec

NO_DECAY_A_LOG = -40.0


class GatedDeltaNet(Recurrent):
    reads = "both"

    def __init__(self, context: BuildContext, name: str, spec: GdnSpec) -> None:
        values, hidden = spec.value_heads * spec.value_dim, context.config.hidden
        channels, state = 2 * spec.key_heads * spec.key_dim + values, (spec.value_heads, spec.value_dim, spec.key_dim)
        super().__init__(context, name, state, (spec.conv_width - 1, channels))
        self.spec, self.widths, self.state_dtype = spec, [channels, values], STATE_DTYPES[spec.state_dtype]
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
        qkv = self.conv(qkv, self.conv_weight, self.past_caches[0], batch)
        if batch.decodes:
            mixed = ops.gdn_decode(qkv, ba, self.a_log, self.dt_bias, self.state_cache, batch)
        else:
            inputs = ops.gdn_inputs(qkv, ba, self.a_log, self.dt_bias, spec.key_heads, spec.key_dim)
            del qkv
            mixed = self.scan("gdn", inputs, batch)
        gated = ops.gated_norm(mixed, z.view(mixed.shape), self.norm_weight, self.context.config.norm.eps)
        return ops.linear(gated, self.out_proj)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.conv_weight.normal_(0, CONV_STD, generator=generator)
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
        self.a_log[: lasting_heads(gates, self.spec.value_heads)].fill_(NO_DECAY_A_LOG)
