import torch
from torch import Tensor

from layersim.blocks.base import BuildContext
from layersim.blocks.recurrent import CONV_STD, STATE_DTYPES, Recurrent, initialise_decay
from layersim.ops.batch import Batch
from layersim.spec.models.blocks import SplitSsdSpec, SsdSpec


class Mamba2(Recurrent):
    def __init__(self, context: BuildContext, name: str, spec: SsdSpec) -> None:
        inner, hidden = spec.heads * spec.head_dim, context.config.hidden
        xbc_widths = [inner, *[spec.groups * spec.state_dim] * 2]
        channels = sum(xbc_widths)
        super().__init__(context, name, (spec.heads, spec.head_dim, spec.state_dim), (spec.conv_width - 1, channels))
        self.spec, self.widths, self.xbc_widths = spec, [inner, channels, spec.heads], xbc_widths
        self.state_dtype = STATE_DTYPES[spec.state_dtype]
        self.in_proj = self.ops.matrix(sum(self.widths), hidden)
        self.conv_weight = context.parameter(channels, spec.conv_width)
        self.conv_bias = context.parameter(channels)
        self.a_log = context.parameter(spec.heads, dtype=torch.float32)
        self.dt_bias = context.parameter(spec.heads)
        self.skip = context.parameter(spec.heads)
        self.norm_weight = context.parameter(inner)
        self.out_proj = self.ops.matrix(hidden, inner)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        z, xbc, dt = ops.linear(x, self.in_proj).split(self.widths, dim=1)
        xbc = self.conv(xbc, self.conv_weight, self.past_caches[0], batch, self.conv_bias)
        x, b, c = xbc.split(self.xbc_widths, dim=1)
        x, b, c = x.view(len(x), spec.heads, -1), b.view(len(x), spec.groups, -1), c.view(len(x), spec.groups, -1)
        inputs = x, b, c, dt, self.a_log, self.dt_bias, self.skip
        if batch.decodes:
            y = ops.ssd_decode(*inputs, self.state_cache, batch).flatten(1)
        else:
            y = self.scan("ssd", inputs, batch, spec.chunk_size).flatten(1)
        gated = ops.group_norm(
            y, z, self.mean_square(y, z), self.norm_weight, spec.groups, self.context.config.norm.eps
        )
        return ops.linear(gated, self.out_proj)

    def mean_square(self, y: Tensor, z: Tensor) -> Tensor | None:
        """The mean square of a group whose channels lie on several ranks, or None if groups are whole."""
        if not isinstance(self.spec, SplitSsdSpec):
            return None
        return self.all_reduce(self.ops.group_squares(y, z, self.spec.group_ranks))

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.conv_weight.normal_(0, CONV_STD, generator=generator)
        self.norm_weight.fill_(1)
        self.skip.fill_(1)
        initialise_decay(self.a_log, self.dt_bias, generator)
