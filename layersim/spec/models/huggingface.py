"""A Hugging Face `config.json` as a ModelConfig. What is not modelled is refused by name."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import Count, Factor, Name, Real, Size, SmallSize, Spec, lower_case
from layersim.spec.io.files import check_spelling, validated
from layersim.spec.models.config import ModelConfig, repeating_unit
from layersim.spec.models.huggingface_mamba import READERS, mamba_type
from layersim.spec.models.huggingface_quantization import number_format
from layersim.spec.models.rope import Positions


@dataclass(frozen=True)
class _Family:
    """What a `model_type` implies, and transformers' defaults for the keys that real configs leave out."""

    hybrid: bool = False
    """GDN layers, gated attention, norms that scale by (1 + w), and a shared expert."""
    moe: bool = False
    dense_layers: bool = False
    """Whether `mlp_only_layers` and `decoder_sparse_step` apply."""
    qk_norm: bool = True
    head_dim: int | None = None
    renormalize: bool = True
    state_dtype: str = "float32"
    """What vLLM keeps the recurrent state in, unless the config says."""


_FAMILIES = {
    "qwen3_5": _Family(hybrid=True, head_dim=256),
    "qwen3_5_moe": _Family(hybrid=True, head_dim=256, moe=True),
    "qwen3_next": _Family(hybrid=True, head_dim=256, moe=True, dense_layers=True, state_dtype="bfloat16"),
    "qwen3": _Family(head_dim=128),
    "qwen3_moe": _Family(moe=True, dense_layers=True, renormalize=False),
    "llama": _Family(qk_norm=False),
}

STATE_NAMES = {"float32": "fp32", "bfloat16": "bf16"}

# A config that sets one of these keys has the feature.
_FEATURES = {
    "kv_lora_rank": "multi-head latent attention (MLA)",
    "linear_attn_config": "Kimi delta attention (KDA) in this model_type",
    **dict.fromkeys(("ssm_cfg", "mamba_num_heads", "mamba_d_state"), "Mamba layers in this model_type"),
    "use_sliding_window": "sliding-window attention",
    "attention_chunk_size": "chunk-local attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "attention_bias": "biases in attention",
    "qkv_bias": "biases in attention",
    "mlp_bias": "biases in the MLP",
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "per_layer_config": "settings for single layers",
}

# Any other value of these keys is not modelled.
_CHOICES = {
    "hidden_act": ("an activation other than SiLU", ("silu", "swish")),
    "output_gate_type": ("a GDN output gate other than SiLU", ("silu", "swish")),
    "mamba_ssm_dtype": ("a recurrent state in neither float32 nor bfloat16", tuple(STATE_NAMES)),
    "mamba_ssm_cache_dtype": ("a recurrent state that is not float32", ("float32", "auto")),
    "scoring_func": ("a router without softmax", ("softmax",)),
    "is_causal": ("attention that is not causal", (True,)),
}

_MIXERS = {"linear_attention": "gdn", "full_attention": "attention"}


class _Keys(Spec):
    """The keys that give shapes. A config.json holds many others."""

    model_config = ConfigDict(extra="ignore")

    hidden_size: Size
    num_hidden_layers: SmallSize
    vocab_size: Count
    num_attention_heads: SmallSize
    num_key_value_heads: SmallSize | None = None
    head_dim: SmallSize | None = None
    attn_output_gate: bool | None = None
    rms_norm_eps: Real = 1e-6
    tie_word_embeddings: bool = False
    layer_types: tuple[Name, ...] | None = None
    full_attention_interval: SmallSize = 4
    linear_num_key_heads: SmallSize | None = None
    linear_num_value_heads: SmallSize | None = None
    linear_key_head_dim: SmallSize = 128
    linear_value_head_dim: SmallSize = 128
    linear_conv_kernel_dim: SmallSize = 4
    mamba_ssm_dtype: Name | None = None
    intermediate_size: Count | None = None
    num_experts: Annotated[Count, Field(ge=0)] | None = None
    num_local_experts: Annotated[Count, Field(ge=0)] | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool | None = None
    decoder_sparse_step: SmallSize = 1
    mlp_only_layers: tuple[Count, ...] | None = None
    max_position_embeddings: Positions | None = None
    rope_theta: Real = 10_000.0
    partial_rotary_factor: Factor | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None


class _Rope(Spec):
    """Text tokens have one position on all three M-RoPE axes, so the `mrope_` keys change nothing."""

    rope_type: Name | None = None
    type: Name = "default"
    rope_theta: Real | None = None
    partial_rotary_factor: Factor | None = None
    mrope_section: Any = None
    mrope_interleaved: Any = None
    factor: Factor | None = None
    original_max_position_embeddings: Positions | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    beta_fast: Factor | None = None
    beta_slow: Factor | None = None
    attention_factor: Factor | None = None
    mscale: Real | None = None
    mscale_all_dim: Real | None = None
    truncate: bool | None = None


def import_config(
    data: Any, name: str, origin: str = "config.json", folder: Path | None = None, dtype_given: bool = False
) -> ModelConfig:
    """The text model of a parsed `config.json`, without its vision tower and multi-token prediction.

    `folder` is the checkpoint's. With `dtype_given` the caller chooses the dtype, so no number format is refused.
    """
    settings = _flattened(data, origin)
    kind = mamba_type(settings)
    config = READERS[kind](settings, origin) if kind else _decoder(settings, origin)
    config |= {"name": name, "description": f"Hugging Face config of type {kind or lower_case(settings['model_type'])}"}
    try:
        config |= number_format(settings, origin, folder)
    except LayersimError:
        if not dtype_given:
            raise
    return validated(ModelConfig, config, f"{origin}, once imported")


def _decoder(settings: dict[str, Any], origin: str) -> dict[str, Any]:
    family = _family(settings, origin)
    keys = validated(_Keys, settings, origin)
    with inside(origin):
        check_spelling(settings, keys)
        layers = list(zip(_mixers(keys, family), _feed_forwards(keys, family), strict=True))
        builders = {"gdn": _gdn, "attention": _attention, "mlp": _mlp, "moe": _moe}
        used = {block for layer in layers for block in layer}
        blocks = {block: build(keys, family) for block, build in builders.items() if block in used}
    return {
        "hidden": keys.hidden_size,
        "layers": keys.num_hidden_layers,
        "vocab": keys.vocab_size,
        "tie_embeddings": keys.tie_word_embeddings,
        "norm": {"eps": keys.rms_norm_eps, "zero_centered": family.hybrid},
        "blocks": {block: {"type": block, **sizes} for block, sizes in blocks.items()},
        "pattern": repeating_unit(layers),
    }


def _flattened(data: Any, origin: str) -> dict[str, Any]:
    """The text model's keys, with those that a multimodal config keeps at the top."""
    text = (data.get("text_config") or {}) if isinstance(data, dict) else None
    if not isinstance(text, dict):
        raise LayersimError(f"{origin}: the config and its text_config must be JSON objects")
    settings = {lower_case(key): value for key, value in [*data.items(), *text.items()] if value is not None}
    if data.get("tie_word_embeddings") is True:
        settings["tie_word_embeddings"] = True
    # The outer type decides: another multimodal model may wrap a known text model in ways of its own.
    return settings | {"model_type": data.get("model_type") or text.get("model_type")}


def _family(settings: dict[str, Any], origin: str) -> _Family:
    model_type = settings["model_type"]
    family = _FAMILIES.get(str(lower_case(model_type)).removesuffix("_text"))
    found = {feature: key for key, feature in _FEATURES.items() if settings.get(key)}
    if settings.get("sliding_window") and "use_sliding_window" not in settings:
        found["sliding-window attention"] = "sliding_window"
    for key, (feature, allowed) in _CHOICES.items():
        if lower_case(settings.get(key, allowed[0])) not in allowed:
            found[feature] = f"{key} {shown(settings[key])}"
    refused = [f"{feature} [{key}]" for feature, key in found.items()]
    if family is None and model_type is not None:
        refused.append(f"model_type {shown(model_type)}")
    if family is not None and not refused:
        return family
    cause = f"layersim does not model {listing(refused)}" if refused else "model_type: this key is required"
    way_out = "" if family else f"; the types that can be imported are {listing([*_FAMILIES, *READERS], 'and')}"
    raise LayersimError(f"{origin}: {cause}{way_out}")


def _not_modelled(feature: str, way_out: str = "") -> LayersimError:
    return LayersimError(f"layersim does not model {feature}" + (f"; {way_out}" if way_out else ""))


def _required(keys: _Keys, name: str) -> int:
    value: int | None = getattr(keys, name)
    if value is None:
        raise LayersimError(f"{name}: this key is required")
    return value


def _mixers(keys: _Keys, family: _Family) -> list[str]:
    if keys.layer_types is None:
        interval = keys.full_attention_interval if family.hybrid else 1
        return ["gdn" if (index + 1) % interval else "attention" for index in range(keys.num_hidden_layers)]
    for kind in keys.layer_types:
        if kind not in (_MIXERS if family.hybrid else ["full_attention"]):
            raise _not_modelled(f"layers of type {shown(kind)} [layer_types]")
    if len(keys.layer_types) != keys.num_hidden_layers:
        raise LayersimError(
            f"layer_types lists {len(keys.layer_types)} layers, but num_hidden_layers is {keys.num_hidden_layers}"
        )
    return [_MIXERS[kind] for kind in keys.layer_types]


def _experts(keys: _Keys) -> int:
    """Transformers 5 saves Qwen3's `num_experts` as `num_local_experts`."""
    return _required(keys, "num_experts") if keys.num_local_experts is None else keys.num_local_experts


def _feed_forwards(keys: _Keys, family: _Family) -> list[str]:
    if not family.moe and (keys.num_experts or keys.num_local_experts):
        raise _not_modelled("experts in a dense model_type [num_experts]")
    if not family.moe or not _experts(keys):
        return ["mlp"] * keys.num_hidden_layers
    dense, step = set(keys.mlp_only_layers or ()), keys.decoder_sparse_step
    if not family.dense_layers and (dense or step != 1):
        raise _not_modelled("dense layers in this model_type [mlp_only_layers, decoder_sparse_step]")
    return ["mlp" if index in dense or (index + 1) % step else "moe" for index in range(keys.num_hidden_layers)]


def _gdn(keys: _Keys, family: _Family) -> dict[str, Any]:
    return {
        "key_heads": _required(keys, "linear_num_key_heads"),
        "value_heads": _required(keys, "linear_num_value_heads"),
        "key_dim": keys.linear_key_head_dim,
        "value_dim": keys.linear_value_head_dim,
        "conv_width": keys.linear_conv_kernel_dim,
        "state_dtype": STATE_NAMES[keys.mamba_ssm_dtype or family.state_dtype],
    }


def _attention(keys: _Keys, family: _Family) -> dict[str, Any]:
    heads = keys.num_attention_heads
    head_dim = keys.head_dim or family.head_dim or keys.hidden_size // heads
    rope = _rope(keys)
    rotating = rope.partial_rotary_factor or keys.partial_rotary_factor or (0.25 if family.hybrid else 1.0)
    if rotating != 1 and not family.hybrid:
        raise _not_modelled("a partial rotation in this model_type [partial_rotary_factor]")
    # Only Llama defaults to one KV head for each query head; Qwen's defaults are one checkpoint's sizes.
    kv_heads = _required(keys, "num_key_value_heads") if family.qk_norm else keys.num_key_value_heads
    return {
        "heads": heads,
        "kv_heads": kv_heads or heads,
        "head_dim": head_dim,
        "rotary_dim": int(head_dim * rotating),
        "rope_theta": keys.rope_theta if rope.rope_theta is None else rope.rope_theta,
        "rope_scaling": _rope_scaling(rope, keys),
        "qk_norm": family.qk_norm,
        "output_gate": family.hybrid and keys.attn_output_gate is not False,
    }


def _rope(keys: _Keys) -> _Rope:
    key = "rope_scaling" if keys.rope_scaling else "rope_parameters"
    given = (keys.rope_parameters or {}) | (keys.rope_scaling or {})
    # A rope_scaling added by hand overrides the type in rope_parameters, under either spelling.
    latest = keys.rope_scaling or given
    kind = lower_case(latest.get("rope_type") or latest.get("type") or "default")
    if kind not in ("default", "mrope", "linear", "llama3", "yarn"):
        raise _not_modelled(f"rope type {shown(kind)} [{key}]", "use default, linear, llama3 or yarn")
    return validated(_Rope, given | {"type": kind}, key)


def _rope_scaling(rope: _Rope, keys: _Keys) -> dict[str, Any] | None:
    if rope.type in ("default", "mrope"):
        return None
    scaling: dict[str, Any] = {"type": rope.type, "factor": rope.factor}
    if rope.type == "linear":
        return scaling
    context = rope.original_max_position_embeddings or _required(keys, "max_position_embeddings")
    scaling["original_max_position_embeddings"] = context
    if rope.type == "llama3":
        return scaling | rope.model_dump(include={"low_freq_factor", "high_freq_factor"}, exclude_none=True)
    scaling["factor"] = rope.factor or _required(keys, "max_position_embeddings") / context
    if rope.mscale and rope.mscale_all_dim:
        growth = 0.1 * math.log(max(scaling["factor"], 1))
        scaling["attention_factor"] = (1 + growth * rope.mscale) / (1 + growth * abs(rope.mscale_all_dim))
    optional = {"beta_fast", "beta_slow", "attention_factor", "truncate"}
    return scaling | rope.model_dump(include=optional, exclude_none=True)


def _mlp(keys: _Keys, family: _Family) -> dict[str, Any]:
    return {"width": _required(keys, "intermediate_size")}


def _moe(keys: _Keys, family: _Family) -> dict[str, Any]:
    if keys.shared_expert_intermediate_size and not family.hybrid:
        raise _not_modelled("a shared expert in this model_type [shared_expert_intermediate_size]")
    return {
        "experts": _experts(keys),
        "top_k": _required(keys, "num_experts_per_tok"),
        "width": _required(keys, "moe_intermediate_size"),
        "shared_width": _required(keys, "shared_expert_intermediate_size") if family.hybrid else 0,
        "renormalize": family.renormalize if keys.norm_topk_prob is None else keys.norm_topk_prob,
    }
