"""The sizes in the `config.json` of a Mamba2 or Nemotron-H model. What is not modelled is refused by name."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import ConfigDict

from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import Count, Name, Real, Size, SmallSize, Spec, lower_case
from layersim.spec.io.files import check_spelling, validated
from layersim.spec.models.config import repeating_unit

Settings = Mapping[str, Any]
Sizes = dict[str, Any]
"""The keys of a model file, apart from its name, description and dtype."""

# Any other value of these keys is not modelled.
_ONLY: dict[str, tuple[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("use_bias", "mamba_proj_bias", "bias"), ("biases in Mamba's projections", (False,))),
    **dict.fromkeys(("use_conv_bias", "mamba_conv_bias", "conv_bias"), ("a Mamba conv without a bias", (True,))),
    **dict.fromkeys(("hidden_act", "mamba_hidden_act"), ("an activation other than SiLU", ("silu", "swish"))),
    **dict.fromkeys(("rms_norm", "rmsnorm"), ("a norm other than RMSNorm", (True,))),
    **dict.fromkeys(("n_group", "topk_group"), ("routing by groups of experts", (1,))),
    "norm_before_gate": ("a Mamba norm that precedes its gate", (False,)),
    "d_has_hdim": ("a skip for each channel", (False,)),
    "d_ssm": ("a scan over part of the channels", (None,)),
    "d_intermediate": ("MLPs between Mamba layers", (0,)),
    "attn_layer_idx": ("attention between Mamba layers", ([],)),
    "mlp_hidden_act": ("an FFN activation other than squared ReLU", ("relu2",)),
    "attention_bias": ("biases in attention", (False,)),
    "mlp_bias": ("biases in the MLP", (False,)),
    "sliding_window": ("sliding-window attention", (None,)),
    "moe_latent_size": ("experts in a latent space", (None,)),
    "n_shared_experts": ("more than one shared expert", (1, 0)),
    "block_configs": ("settings for single layers", (None,)),
    "mamba_ssm_cache_dtype": ("a recurrent state that is not float32", ("float32", "auto")),
}
# Transformers 5 writes infinity as an object.
_NO_STEP_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])
_ONLY |= dict.fromkeys(("time_step_limit", "mamba_dt_limit", "dt_limit"), ("a limit on the step", _NO_STEP_LIMIT))

_LAYERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "ssd"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}
_NARROW_STATE = {"state_dtype": "bf16"}
"""vLLM keeps Mamba2's state in the model's dtype, and Nemotron-H's in fp32."""
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_chunk_size": "chunk_size"}


class _Keys(Spec):
    model_config = ConfigDict(extra="ignore")


class _MambaSsm(_Keys):
    """state-spaces/mamba's own format, with the keys of `ssm_cfg` and the defaults of its `Mamba2`."""

    d_model: Size
    n_layer: SmallSize
    vocab_size: Count
    pad_vocab_size_multiple: SmallSize = 8
    tie_embeddings: bool = True
    expand: SmallSize = 2
    headdim: SmallSize = 64
    ngroups: SmallSize = 1
    d_state: SmallSize = 128
    d_conv: SmallSize = 4
    chunk_size: SmallSize = 256


class _Transformers(_Keys):
    hidden_size: Size
    vocab_size: Count
    tie_word_embeddings: bool = False
    layer_norm_epsilon: Real = 1e-5
    n_groups: SmallSize = 8
    conv_kernel: SmallSize = 4


class _Mamba2(_Transformers):
    num_hidden_layers: SmallSize
    num_heads: SmallSize
    head_dim: SmallSize = 64
    state_size: SmallSize = 128
    chunk_size: SmallSize = 256


class _NemotronH(_Transformers):
    num_hidden_layers: SmallSize | None = None
    hybrid_override_pattern: str | None = None
    layers_block_type: tuple[Name, ...] | None = None
    mamba_num_heads: SmallSize
    mamba_head_dim: SmallSize = 64
    ssm_state_size: SmallSize = 128
    chunk_size: SmallSize = 128
    num_attention_heads: SmallSize | None = None
    num_key_value_heads: SmallSize | None = None
    head_dim: SmallSize | None = None
    attention_head_dim: SmallSize = 128
    intermediate_size: Size | None = None
    n_routed_experts: Count | None = None
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count | None = None
    n_shared_experts: Count = 1
    moe_shared_expert_intermediate_size: Count | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: Real = 1.0


K = TypeVar("K", bound=_Keys)


def _read(kind: type[K], settings: Settings, origin: str) -> K:
    refused = {
        feature: f"{feature} [{key} {shown(settings[key])}]"
        for key, (feature, allowed) in _ONLY.items()
        if lower_case(settings.get(key, allowed[0])) not in allowed
    }
    if refused:
        raise LayersimError(f"{origin}: layersim does not model {listing(refused.values())}")
    keys = validated(kind, dict(settings), origin)
    with inside(origin):
        check_spelling(settings, keys)
    return keys


def _mamba_ssm(settings: Settings, origin: str) -> Sizes:
    mixer = settings.get("ssm_cfg", {})
    if not isinstance(mixer, dict) or lower_case(mixer.get("layer")) != "mamba2":
        raise LayersimError(f"{origin}: layersim does not model Mamba1 layers [ssm_cfg]; its layer must be Mamba2")
    keys = _read(_MambaSsm, {**settings, **{lower_case(key): value for key, value in mixer.items()}}, origin)
    heads, rest = divmod(keys.expand * keys.d_model, keys.headdim)
    if rest:
        raise LayersimError(f"{origin}: headdim {keys.headdim} must divide expand x d_model")
    ssd = _ssd(heads, keys.headdim, keys.ngroups, keys.d_state, keys.d_conv, keys.chunk_size)
    return {
        "hidden": keys.d_model,
        "layers": keys.n_layer,
        "vocab": keys.vocab_size + -keys.vocab_size % keys.pad_vocab_size_multiple,
        "tie_embeddings": keys.tie_embeddings,
        "norm": {"eps": 1e-5},
        "blocks": {"ssd": ssd | _NARROW_STATE},
        "pattern": [["ssd"]],
    }


def _mamba2(settings: Settings, origin: str) -> Sizes:
    keys = _read(_Mamba2, settings, origin)
    ssd = _ssd(keys.num_heads, keys.head_dim, keys.n_groups, keys.state_size, keys.conv_kernel, keys.chunk_size)
    return _model(keys, ["ssd"] * keys.num_hidden_layers, {"ssd": ssd | _NARROW_STATE})


def _nemotron_h(settings: Settings, origin: str) -> Sizes:
    keys = _read(_NemotronH, {_OLDER_KEYS.get(key, key): value for key, value in settings.items()}, origin)
    layers = _nemotron_layers(keys, origin)

    def required(name: str) -> int:
        if (value := getattr(keys, name)) is None:
            raise LayersimError(f"{origin}: {name}: this key is required")
        return value

    builders: dict[str, Callable[[], Sizes]] = {
        "ssd": lambda: _ssd(
            keys.mamba_num_heads,
            keys.mamba_head_dim,
            keys.n_groups,
            keys.ssm_state_size,
            keys.conv_kernel,
            keys.chunk_size,
        ),
        # Nemotron 3's configs have rope keys, which its attention does not use.
        "attention": lambda: {
            "type": "attention",
            "heads": required("num_attention_heads"),
            "kv_heads": required("num_key_value_heads"),
            "head_dim": keys.head_dim or keys.attention_head_dim,
            "rotary_dim": 0,
        },
        "mlp": lambda: {"type": "relu2_mlp", "width": required("intermediate_size")},
        "moe": lambda: {
            "type": "relu2_moe",
            "experts": required("n_routed_experts"),
            "top_k": required("num_experts_per_tok"),
            "width": required("moe_intermediate_size"),
            "shared_width": keys.n_shared_experts and required("moe_shared_expert_intermediate_size"),
            "renormalize": keys.norm_topk_prob,
            "routed_scale": keys.routed_scaling_factor,
        },
    }
    return _model(keys, layers, {name: build() for name, build in builders.items() if name in layers})


def _nemotron_layers(keys: _NemotronH, origin: str) -> list[str]:
    key = "layers_block_type" if keys.layers_block_type else "hybrid_override_pattern"
    if not (kinds := getattr(keys, key)):
        raise LayersimError(f"{origin}: {key}: this key is required")
    for kind in kinds:
        if kind not in _LAYERS:
            raise LayersimError(f"{origin}: layersim does not model layers of type {shown(kind)} [{key}]")
    if keys.num_hidden_layers not in (None, len(kinds)):
        raise LayersimError(
            f"{origin}: {key} lists {len(kinds)} layers, but num_hidden_layers is {keys.num_hidden_layers}"
        )
    return [_LAYERS[kind] for kind in kinds]


def _ssd(heads: int, head_dim: int, groups: int, state_dim: int, conv_width: int, chunk_size: int) -> Sizes:
    sizes = {"heads": heads, "head_dim": head_dim, "groups": groups, "state_dim": state_dim}
    return {"type": "ssd", **sizes, "conv_width": conv_width, "chunk_size": chunk_size}


def _model(keys: _Transformers, layers: list[str], blocks: dict[str, Sizes]) -> Sizes:
    return {
        "hidden": keys.hidden_size,
        "layers": len(layers),
        "vocab": keys.vocab_size,
        "tie_embeddings": keys.tie_word_embeddings,
        "norm": {"eps": keys.layer_norm_epsilon},
        "blocks": blocks,
        "pattern": repeating_unit([(name,) for name in layers]),
    }


READERS: dict[str, Callable[[Settings, str], Sizes]] = {
    "mamba2": _mamba2,
    "nemotron_h": _nemotron_h,
    "mamba_ssm": _mamba_ssm,
}


def mamba_type(settings: Settings) -> str | None:
    """The key of `READERS` for this config, if any. state-spaces/mamba writes no `model_type`."""
    if settings["model_type"] is None:
        return "mamba_ssm" if "ssm_cfg" in settings else None
    return name if (name := str(lower_case(settings["model_type"]))) in READERS else None
