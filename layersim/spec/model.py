"""A model as data: named blocks, and a pattern of layers over them."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Size = Annotated[int, Field(gt=0)]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class GdnSpec(Spec):
    """A gated delta rule mixer."""

    type: Literal["gdn"] = "gdn"
    key_heads: Size
    value_heads: Size
    key_dim: Size = 128
    value_dim: Size = 128
    conv_width: Size = 4


class AttentionSpec(Spec):
    """Causal softmax attention. The first `rotary_dim` channels of each head rotate."""

    type: Literal["attention"] = "attention"
    heads: Size
    kv_heads: Size
    head_dim: Size
    rotary_dim: Size
    rope_theta: float = 10_000.0
    qk_norm: bool = False
    output_gate: bool = False


class MlpSpec(Spec):
    """A SwiGLU feed-forward network."""

    type: Literal["mlp"] = "mlp"
    width: Size


class MoeSpec(Spec):
    """Routed SwiGLU experts, and a gated shared expert unless `shared_width` is 0."""

    type: Literal["moe"] = "moe"
    experts: Size
    top_k: Size
    width: Size
    shared_width: int = 0
    renormalize: bool = True


BlockSpec = Annotated[GdnSpec | AttentionSpec | MlpSpec | MoeSpec, Field(discriminator="type")]


class NormSpec(Spec):
    """RMSNorm of the residual stream and of q and k. `zero_centered` scales by (1 + w), not by w."""

    eps: float = 1e-6
    zero_centered: bool = False


class ModelConfig(Spec):
    name: str
    description: str = ""
    hidden: Size
    layers: Size
    vocab: Size
    tie_embeddings: bool = False
    dtype: str = "bf16"
    norm: NormSpec = NormSpec()
    blocks: dict[str, BlockSpec]
    pattern: tuple[tuple[str, ...], ...]
    """Each layer's block names. The pattern repeats until there are `layers` layers."""
