"""The published configs of the families with windows, sigmoid routers or MLA."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import layersim
from layersim.planning.modes import plan_of
from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import load_model
from layersim.spec.models.huggingface import import_config
from layersim.spec.request.options import make_request
from tests.hf_configs import published

SHIPPED = {
    "qwen25-7b": "Qwen2.5-7B-Instruct",
    "mixtral-8x7b": "Mixtral-8x7B",
    "glm-4.7": "GLM-4.7",
    "minimax-m2": "MiniMax-M2.5",
    "nemotron-3-nano": "Nemotron-3-Nano-30B-A3B",
    "gemma3-27b": "Gemma-3",
    "gpt-oss-120b": "gpt-oss-120b",
    "deepseek-v3": "DeepSeek-V3",
    "kimi-linear-48b": "Kimi-Linear-48B-A3B",
}
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "vocab_size": 96, "num_attention_heads": 8, "intermediate_size": 48}
EXPERTS = {"num_local_experts": 32, "moe_intermediate_size": 16}


def small(model_type, **changes):
    return import_config({"model_type": model_type, **SIZES, **changes}, "small")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_equals_its_published_config(name):
    free = {"name", "description", "dtype", "notes"}
    theirs = import_config(json.loads(published(SHIPPED[name]).read_text()), name, dtype_given=True)
    assert load_model(name).model_dump(exclude=free) == theirs.model_dump(exclude=free)


@pytest.mark.parametrize("name", ["Mistral-Nemo-12B", "Phi-3", "Kimi-K2-Instruct", *SHIPPED.values()])
def test_a_published_config_has_the_parameter_count_of_transformers(name):
    data = json.loads(published(name).read_text())
    ours = plan_of(make_request(import_config(data, name, dtype_given=True), dtype="bf16", seqlens=16))
    text = data.get("text_config", data) | {"quantization_config": None}
    kind = text.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    assert ours.total.parameters == theirs.num_parameters()


def test_a_null_window_or_query_rank_turns_it_off_and_a_missing_one_has_the_default():
    assert [spec.window for spec in small("mistral").blocks.values() if spec.type == "attention"] == [4096]
    assert small("mistral", sliding_window=None).blocks["attention"].window is None
    assert small("mistral", max_position_embeddings=4096).blocks["attention"].window is None
    assert small("deepseek_v3", **EXPERTS).blocks["mla"].q_rank == 1536
    assert small("deepseek_v3", **EXPERTS, q_lora_rank=None).blocks["mla"].q_rank == 0


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50}, "soft-capped attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("gpt_oss", EXPERTS | {"swiglu_limit": 5}, "swiglu_limit 5"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "list 4 factors"),
        ("deepseek_v3", EXPERTS | {"scoring_func": "softmax"}, "without a sigmoid"),
        ("deepseek_v3", EXPERTS | {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek_v3", EXPERTS | {"attention_bias": True}, "biases in attention"),
        ("deepseek_v3", EXPERTS | {"n_group": 5}, "groups 5 must divide"),
        ("minimax_m2", EXPERTS | {"attn_type_list": [1, 0, 1, 1]}, "lightning attention"),
        ("kimi_linear", EXPERTS | {"linear_attn_config": {"kda_layers": [1, 2]}}, "must list layers 1 to 4"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(model_type, changes, message):
    with pytest.raises(LayersimError, match=message):
        small(model_type, **changes)


def test_fp8_is_refused_for_experts_with_biases():
    with pytest.raises(LayersimError, match=r"clamped SwiGLU.*--dtype bf16"):
        make_request("gpt-oss-120b", dtype="fp8-row")


def test_image_tokens_see_each_other_where_vllm_takes_them_to():
    assert small("gemma3", text_config={"model_type": "gemma3_text"}).bidirectional_images
    assert small("llama", is_mm_prefix_lm=True).bidirectional_images
    assert not small("gemma3_text").bidirectional_images
    assert not small("gemma3", is_mm_prefix_lm=False).bidirectional_images
    assert not small("llama", text_config={"is_mm_prefix_lm": True}).bidirectional_images
    with pytest.raises(LayersimError, match="is_mm_prefix_lm: it must be true or false"):
        small("gemma3", is_mm_prefix_lm="no")


@pytest.mark.parametrize(("model_type", "batch"), [("gemma3_text", 32), ("gemma3", 32), ("gemma3", 1)])
def test_a_window_with_the_wide_heads_of_the_smaller_gemmas_costs_about_what_its_keys_do(model_type, batch):
    def over_global(head_dim):
        sizes = {"num_hidden_layers": 6, "num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
        model = small(model_type, head_dim=head_dim, **sizes)
        result = layersim.simulate(model, gpu="h200", mode="decode", seqlens=1024, batch=batch)
        each_ms = {row.block: row.ms / row.calls for row in result.ops if row.op == "attention"}
        return each_ms["window_attention"] / each_ms["attention"]

    # Windows were measured only with heads of 128.
    wide = over_global(256)
    assert 0.9 < wide / over_global(128) < 1.4
    # For one sequence, Triton's windowed kernel is measurably the faster one, even where the window holds every key.
    assert batch == 1 or 0.9 < wide < 1.4
