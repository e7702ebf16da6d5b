from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from layersim.spec.catalog import load_model
from layersim.spec.errors import LayersimError
from layersim.spec.files import read_json
from layersim.spec.huggingface import import_config

CONFIGS = Path(__file__).parents[1] / "data" / "hf_configs"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def text_config(name, **changes):
    data = read_json(CONFIGS / f"{name}.json")
    return data.get("text_config", data) | changes


def matrix_sizes(spec, hidden):
    """The values in a block's projections."""
    match spec.type:
        case "gdn":
            values = spec.value_heads * spec.value_dim
            return hidden * (2 * spec.key_heads * spec.key_dim + 3 * values + 2 * spec.value_heads)
        case "attention":
            return hidden * spec.head_dim * ((2 + spec.output_gate) * spec.heads + 2 * spec.kv_heads)
        case "mlp":
            return hidden * 3 * spec.width
    shared = 3 * spec.shared_width + bool(spec.shared_width)
    return hidden * (spec.experts * (3 * spec.width + 1) + shared)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen3.6-27B", {}),
        ("Qwen3.5-35B-A3B", {}),
        ("Qwen3-Next-80B-A3B", {}),
        ("Qwen3-Next-80B-A3B", {"mlp_only_layers": [0, 3], "full_attention_interval": 3}),
        ("Qwen3-8B", {}),
        ("Qwen3-30B-A3B", {}),
        ("Qwen3-30B-A3B", {"mlp_only_layers": [1], "decoder_sparse_step": 2}),
        ("Llama-3.1-8B", {}),
    ],
)
def test_each_layer_has_the_projections_that_transformers_builds(name, changes):
    data = text_config(name, **changes)
    config = import_config(data, name)
    theirs = AutoConfig.for_model(**data)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(theirs).model.layers
    expected = [
        sum(weight.numel() for key, weight in layer.named_parameters() if weight.ndim > 1 and "conv" not in key)
        for layer in layers
    ]
    sizes = {block: matrix_sizes(spec, config.hidden) for block, spec in config.blocks.items()}
    assert [sum(sizes[block] for block in layer) for layer in config.layer_list()] == expected
    assert import_config(theirs.to_dict(), name) == config


@pytest.mark.parametrize(
    ("name", "zero_centered", "qk_norm", "rotary_dim", "theta"),
    [
        ("Qwen3-Next-80B-A3B", True, True, 64, 1e7),
        ("Qwen3-8B", False, True, 128, 1e6),
        ("Llama-3.1-8B", False, False, 128, 5e5),
    ],
)
def test_what_the_model_type_implies(name, zero_centered, qk_norm, rotary_dim, theta):
    config = load_model(CONFIGS / f"{name}.json")
    attention = config.blocks["attention"]
    assert config.norm.zero_centered == zero_centered
    assert (attention.qk_norm, attention.rotary_dim, attention.rope_theta) == (qk_norm, rotary_dim, theta)


def test_yarn_added_by_hand_keeps_the_other_rope_settings():
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 262144}
    attention = import_config(text_config("Qwen3.5-4B", rope_scaling=yarn), "m").blocks["attention"]
    assert (attention.rope_scaling.type, attention.rope_theta, attention.rotary_dim) == ("yarn", 1e7, 64)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("DeepSeek-V3", {}, "MLA"),
        ("Qwen3-8B", {"linear_attn_config": {"kda_layers": [1]}}, "KDA"),
        ("Qwen3-8B", {"model_type": "gemma2"}, "model_type 'gemma2'"),
        ("Qwen3-8B", {"model_type": None}, "model_type: this key is required"),
        ("Qwen3-8B", {"use_sliding_window": True}, "sliding-window"),
        ("Llama-3.1-8B", {"sliding_window": 4096}, "sliding-window"),
        ("Qwen3-8B", {"layer_types": ["sliding_attention"] * 36}, "sliding_attention"),
        ("Qwen3-8B", {"attention_bias": True}, "biases in attention"),
        ("Llama-3.1-8B", {"mlp_bias": True}, "biases in the MLP"),
        ("Qwen3-8B", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("Qwen3-8B", {"rope_scaling": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ("Qwen3-8B", {"torch_dtype": "float32"}, "'float32' weights"),
        ("Qwen3-8B", {"quantization_config": {"quant_method": "awq"}}, "quant_method 'awq'"),
        ("Qwen3-8B", {"quantization_config": {"quant_method": "fp8"}}, "without weight_block_size"),
        ("Qwen3-8B", {"quantization_config": FP8 | {"activation_scheme": "static"}}, "static"),
        ("Qwen3-8B", {"quantization_config": FP8 | {"ignored_layers": ["layers.0.mlp"]}}, "layers.0.mlp"),
        ("Qwen3-8B", {"num_experts": 8}, "experts in a dense model_type"),
        ("Qwen3-8B", {"hidden_size": None}, "hidden_size: this key is required"),
        ("Qwen3-8B", {"num_hidden_layers": 10**9}, "num_hidden_layers: must be at most"),
        ("Qwen3-8B", {"rope_theta": None, "rope_thetta": 1e6}, "did you mean rope_theta"),
        ("Qwen3.5-4B", {"mamba_ssm_dtype": "float16"}, "recurrent state"),
        ("Qwen3.5-4B", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("Qwen3.5-4B", {"num_hidden_layers": 8}, "layer_types lists 32 layers"),
        ("Qwen3.5-35B-A3B", {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(name, changes, message):
    with pytest.raises(LayersimError, match=rf"^config\.json: .*{message}"):
        import_config(text_config(name, **changes), name)
