"""Imports a Hugging Face `config.json` as a ModelConfig. A feature that is not modelled is refused by name."""

from pathlib import Path
from typing import Any

from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.counts import shown
from layersim.spec.io.fields import lower_case
from layersim.spec.io.files import validated
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.huggingface import decoders, mamba, sigmoid_routed, windowed
from layersim.spec.models.huggingface.family import Family, unmodelled
from layersim.spec.models.huggingface.quantization import number_format

FAMILIES: dict[str, type[Family]] = {
    "qwen3_5": decoders.Qwen35,
    "qwen3_5_moe": decoders.Qwen35Moe,
    "qwen3_next": decoders.Qwen3Next,
    "qwen3": decoders.Qwen3,
    "qwen3_moe": decoders.Qwen3Moe,
    "qwen3_vl": decoders.Qwen3Vl,
    "qwen3_vl_moe": decoders.Qwen3VlMoe,
    "qwen2": windowed.Qwen2,
    "qwen2_vl": windowed.Qwen2Vl,
    "qwen2_5_vl": windowed.Qwen2Vl,
    "llama": decoders.Llama,
    "mistral": windowed.Mistral,
    "mixtral": windowed.Mixtral,
    "phi3": windowed.Phi3,
    "gemma3": windowed.Gemma3,
    "gpt_oss": windowed.GptOss,
    "glm4_moe": sigmoid_routed.Glm4Moe,
    "glm4_moe_lite": sigmoid_routed.Glm4MoeLite,
    "minimax_m2": sigmoid_routed.MiniMaxM2,
    "deepseek_v3": sigmoid_routed.DeepseekV3,
    "kimi_k2": sigmoid_routed.DeepseekV3,
    "kimi_linear": sigmoid_routed.KimiLinear,
    "mamba2": mamba.Mamba2,
    "nemotron_h": mamba.NemotronH,
    "mamba_ssm": mamba.MambaSsm,
}
"""The class that reads each `model_type`."""
WRAPPERS = ("mistral3", "kimi_k25")
"""The multimodal types that run their text model unchanged, so that its own type decides."""
MM_PREFIX_LMS = ("gemma3",)
"""The types whose image tokens see each other, unless `is_mm_prefix_lm` says otherwise. A `_text` form has none."""
NULL_IS_OFF = ("sliding_window", "q_lora_rank")
"""The keys for which null does not ask for the default. They are read as 0."""


def import_config(
    data: Any, name: str, origin: str = "config.json", folder: Path | None = None, dtype_given: bool = False
) -> ModelConfig:
    """Returns the text model of a parsed `config.json`, without its vision tower.

    `folder` is the checkpoint's. With `dtype_given` the caller chooses the dtype, so no number format is refused.
    """
    with inside(origin):
        settings = _text_settings(data)
        config = validated(_family(settings), settings, "").model_file()
        config["bidirectional_images"] = _has_bidirectional_images(data)
    config |= {"name": name, "description": f"Hugging Face config of type {lower_case(settings['model_type'])}"}
    plain = validated(ModelConfig, config, f"{origin}, once imported")
    try:
        config |= number_format(plain, settings, origin, folder)
    except LayersimError:
        if not dtype_given:
            raise
    return validated(ModelConfig, config, f"{origin}, once imported")


def _has_bidirectional_images(data: dict[str, Any]) -> bool:
    """vLLM reads only the top level for this."""
    outer = _without_nulls(data)
    found = outer.get("is_mm_prefix_lm", lower_case(outer.get("model_type")) in MM_PREFIX_LMS)
    if found not in (True, False):
        raise LayersimError(f"is_mm_prefix_lm: it must be true or false, not {shown(found)}")
    return bool(found)


def _text_settings(data: Any) -> dict[str, Any]:
    """Merges `text_config` with the keys that a multimodal config keeps at the top."""
    text = (data.get("text_config") or {}) if isinstance(data, dict) else None
    if not isinstance(text, dict):
        raise LayersimError("the config and its text_config must be JSON objects")
    outer, inner = _without_nulls(data), _without_nulls(text)
    settings = outer | inner
    if lower_case(outer.get("model_type")) in WRAPPERS and "model_type" in inner:
        del outer["model_type"]
    if outer.get("tie_word_embeddings") is True:
        settings["tie_word_embeddings"] = True
    # The outer type decides, because another multimodal model may wrap a known text model in its own way.
    # state-spaces/mamba writes no type at all.
    untyped = "mamba_ssm" if "ssm_cfg" in settings else None
    return settings | {"model_type": outer.get("model_type") or inner.get("model_type") or untyped}


def _without_nulls(data: dict[str, Any]) -> dict[str, Any]:
    off = {lower_case(key): 0 for key in data if lower_case(key) in NULL_IS_OFF}
    return off | {lower_case(key): value for key, value in data.items() if value is not None}


def _family(settings: dict[str, Any]) -> type[Family]:
    model_type = settings["model_type"]
    if family := FAMILIES.get(str(lower_case(model_type)).removesuffix("_text")):
        return family
    refused = unmodelled(decoders.NEVER_MODELLED, settings) + (
        [f"model_type {shown(model_type)}"] if model_type else []
    )
    cause = f"layersim does not model {listing(refused)}" if refused else "model_type: this key is required"
    raise LayersimError(f"{cause}; the types that can be imported are {listing(FAMILIES, 'and')}")
