"""Blocks for training with a GEMM for each projection, as transformers lays them out."""

from torch import Tensor, nn

from layersim.blocks.attention import SoftmaxAttention
from layersim.blocks.base import Block, BuildContext
from layersim.blocks.ffn import MixtureOfExperts, Mlp, SigmoidExperts
from layersim.blocks.gdn import GatedDeltaNet
from layersim.blocks.training.fp8 import CastWeight
from layersim.ops.batch import Batch
from layersim.spec.models.blocks import AttentionSpec, GdnSpec, MlpSpec, MoeSpec, SigmoidMoeSpec


def _apart(block: Block, name: str, widths: list[int]) -> list[nn.Parameter]:
    """Takes a merged projection out of a block, and returns its parts."""
    make = block.ops.matrix if isinstance(getattr(block, name), CastWeight) else block.context.parameter
    delattr(block, name)
    return [make(width, block.context.config.hidden) for width in widths]


class SeparateGatedDeltaNet(GatedDeltaNet):
    def __init__(self, context: BuildContext, name: str, spec: GdnSpec) -> None:
        super().__init__(context, name, spec)
        self.in_proj_qkv, self.in_proj_z = _apart(self, "in_proj_qkvz", self.widths)
        self.in_proj_b, self.in_proj_a = _apart(self, "in_proj_ba", [spec.value_heads] * 2)
        self.a_log = context.parameter(spec.value_heads)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        qkv, z = ops.linear(x, self.in_proj_qkv), ops.linear(x, self.in_proj_z)
        b, a = (batch.in_rows(ops.linear(x, weight)) for weight in (self.in_proj_b, self.in_proj_a))
        qkv = ops.row_conv(qkv, self.conv_weight, None, batch)
        inputs = ops.row_gdn_inputs(qkv, b, a, self.a_log, self.dt_bias, spec.key_heads, spec.key_dim)
        mixed = ops.row_gdn(*inputs, batch).flatten(0, 1)
        gated = ops.gated_norm(mixed, z.view(mixed.shape), self.norm_weight, self.context.config.norm.eps)
        return ops.linear(gated, self.out_proj)


class SeparateAttention(SoftmaxAttention):
    def __init__(self, context: BuildContext, name: str, spec: AttentionSpec) -> None:
        super().__init__(context, name, spec)
        self.q_proj, self.k_proj, self.v_proj = _apart(self, "qkv_proj", self.widths)
        biased, self.qkv_bias = self.qkv_bias is not None, None
        self.q_bias, self.k_bias, self.v_bias = (context.parameter(width) if biased else None for width in self.widths)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        pairs = (self.q_proj, self.q_bias), (self.k_proj, self.k_bias), (self.v_proj, self.v_bias)
        return tuple(self.ops.linear(x, *pair) for pair in pairs)


class SeparateMlp(Mlp):
    def __init__(self, context: BuildContext, name: str, spec: MlpSpec) -> None:
        super().__init__(context, name, spec)
        self.gate_proj, self.up_proj = _apart(self, "gate_up_proj", [spec.width] * 2)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        return ops.linear(ops.swiglu_pair(ops.linear(x, self.gate_proj), ops.linear(x, self.up_proj)), self.down_proj)


class SeparateMixtureOfExperts(MixtureOfExperts):
    """Only the shared expert differs: the routed ones keep their gate and up projections in one tensor."""

    def __init__(self, context: BuildContext, name: str, spec: MoeSpec) -> None:
        super().__init__(context, name, spec)
        if self.shared is not None:
            self.shared = SeparateMlp(context, name, MlpSpec(width=spec.shared_width))


class SeparateSigmoidExperts(SigmoidExperts):
    def __init__(self, context: BuildContext, name: str, spec: SigmoidMoeSpec) -> None:
        super().__init__(context, name, spec)
        if self.shared is not None:
            self.shared = SeparateMlp(context, name, MlpSpec(width=spec.shared_width))
