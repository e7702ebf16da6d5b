"""KDA and Comba, with the projections of fla's `KimiDeltaAttention` and `Comba`."""

import torch
from torch import Tensor

from layersim.blocks.base import BuildContext
from layersim.blocks.recurrent import CONV_STD, Recurrent, initialise_decay
from layersim.ops.batch import Batch
from layersim.spec.models.blocks import DeltaSpec, KdaSpec


class DeltaMixer(Recurrent):
    reads = "both"

    def __init__(self, context: BuildContext, name: str, spec: DeltaSpec) -> None:
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        widths = [keys, keys, values]
        pasts = ((spec.conv_width - 1, width) for width in widths)
        super().__init__(context, name, (spec.value_heads, spec.value_dim, spec.key_dim), *pasts)
        self.spec, self.widths = spec, widths
        self.q_conv, self.k_conv, self.v_conv = (context.parameter(width, spec.conv_width) for width in widths)
        self.a_log = context.parameter(spec.value_heads, dtype=torch.float32)
        self.norm_weight = context.parameter(spec.value_dim)
        self.out_proj = self.ops.matrix(context.config.hidden, values)

    def convolved(self, qkv: list[Tensor], batch: Batch) -> list[Tensor]:
        """Convolves q, k and v separately, because the scan would have to copy the slices of a joint result."""
        weights, dims = (self.q_conv, self.k_conv, self.v_conv), (*[self.spec.key_dim] * 2, self.spec.value_dim)
        return [
            self.conv(x, weight, cache, batch).view(len(x), -1, dim)
            for x, weight, cache, dim in zip(qkv, weights, self.past_caches, dims, strict=True)
        ]

    def gated_output(self, mixed: Tensor, z: Tensor) -> Tensor:
        eps, sigmoid = self.context.config.norm.eps, True
        gated = self.ops.gated_norm(mixed, z.view(mixed.shape), self.norm_weight, eps, sigmoid)
        return self.ops.linear(gated, self.out_proj)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        for weight in (self.q_conv, self.k_conv, self.v_conv):
            weight.normal_(0, CONV_STD, generator=generator)
        self.norm_weight.fill_(1)


class KimiDeltaAttention(DeltaMixer):
    def __init__(self, context: BuildContext, name: str, spec: KdaSpec) -> None:
        super().__init__(context, name, spec)
        hidden, low_rank, decays = context.config.hidden, spec.value_dim, spec.value_heads * spec.key_dim
        self.merged = spec.merged_qkv
        if self.merged:
            self.in_proj_qkv = self.ops.matrix(sum(self.widths), hidden)
        else:
            self.q_proj, self.k_proj, self.v_proj = (self.ops.matrix(width, hidden) for width in self.widths)
        self.in_proj_b = context.parameter(spec.value_heads, hidden)
        self.decay_down, self.decay_up = context.parameter(low_rank, hidden), context.parameter(decays, low_rank)
        self.dt_bias = context.parameter(decays, dtype=torch.float32)
        self.gate_down, self.gate_up = context.parameter(low_rank, hidden), context.parameter(self.widths[2], low_rank)
        self.gate_bias = context.parameter(self.widths[2]) if spec.gate_bias else None

    def project(self, x: Tensor) -> list[Tensor]:
        if self.merged:
            return list(self.ops.linear(x, self.in_proj_qkv).split(self.widths, dim=1))
        return [self.ops.linear(x, weight) for weight in (self.q_proj, self.k_proj, self.v_proj)]

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        q, k, v = self.convolved(self.project(x), batch)
        a = ops.linear(ops.linear(x, self.decay_down), self.decay_up).view(len(x), self.spec.value_heads, -1)
        inputs = q, k, v, a, ops.linear(x, self.in_proj_b), self.a_log, self.dt_bias
        mixed = ops.kda_decode(*inputs, self.state_cache, batch) if batch.decodes else self.scan("kda", inputs, batch)
        del inputs
        return self.gated_output(mixed, ops.linear(ops.linear(x, self.gate_down), self.gate_up, self.gate_bias))

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        initialise_decay(self.a_log, self.dt_bias, generator)


class Comba(DeltaMixer):
    def __init__(self, context: BuildContext, name: str, spec: DeltaSpec) -> None:
        super().__init__(context, name, spec)
        self.in_proj_qkvz = self.ops.matrix(sum(self.widths) + self.widths[2], context.config.hidden)
        self.in_proj_ba = context.parameter(2 * spec.value_heads, context.config.hidden)
        self.feedback, self.correction = context.parameter(spec.key_heads), context.parameter(spec.key_heads)
        self.dt_bias = context.parameter(spec.value_heads)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        *qkv, z = ops.linear(x, self.in_proj_qkvz).split([*self.widths, self.widths[2]], dim=1)
        q, k, v = self.convolved(qkv, batch)
        ba = ops.linear(x, self.in_proj_ba)
        q, p, log_decay, beta = ops.comba_inputs(q, k, ba, self.feedback, self.correction, self.a_log, self.dt_bias)
        return self.gated_output(self.scan("comba", (q, k, v, p, log_decay, beta), batch), z)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.feedback.fill_(1)
        self.correction.fill_(1)
        initialise_decay(self.a_log, self.dt_bias, generator)
