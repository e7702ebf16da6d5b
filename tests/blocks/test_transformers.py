"""With the same weights, the blocks give transformers' logits."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from layersim.backends.pytorch import grouped_experts
from layersim.blocks.base import run_reference
from layersim.spec.models.huggingface import import_config
from layersim.spec.request.parallelism import shard
from tests.blocks.small import build, prefill, random_sequences, randomised
from tests.ops.compare import relative_error

LENGTHS = (1, 3, 63, 64, 65, 130)
TOLERANCE = 1e-4

COMMON = {
    "hidden_size": 40,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large enough to show if a norm leaves it out.
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 256,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
DENSE = {"intermediate_size": 48}
MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
SHARED = {"shared_expert_intermediate_size": 24}
PARTIAL = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
MROPE = {"rope_parameters": PARTIAL | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3.5": ("qwen3_5_text", HYBRID | DENSE | MROPE | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | MOE | SHARED | MROPE),
    "qwen3-next": (
        "qwen3_next",
        HYBRID | DENSE | MOE | SHARED | {"rope_parameters": PARTIAL, "mlp_only_layers": [1]},
    ),
    "qwen3": ("qwen3", DENSE),
    "qwen3-yarn": ("qwen3", DENSE | {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "qwen3-moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3-moe-not-renormalised": ("qwen3_moe", MOE | {"norm_topk_prob": False}),
    "llama": ("llama", DENSE | {"rope_parameters": LLAMA3}),
}


def fused(*linears):
    return torch.cat([linear.weight for linear in linears])


def ungrouped(linear, groups, widths):
    """Qwen3-Next keeps each key head's rows together, where Qwen3.5 has all of q, then all of k, and so on."""
    parts = linear.weight.unflatten(0, (groups, -1)).split(widths, dim=1)
    return torch.cat([part.flatten(0, 1) for part in parts])


def gdn_weights(gdn):
    if hasattr(gdn, "in_proj_qkvz"):
        groups, group = gdn.num_k_heads, gdn.num_v_heads // gdn.num_k_heads
        qkvz = ungrouped(gdn.in_proj_qkvz, groups, [gdn.head_k_dim] * 2 + [group * gdn.head_v_dim] * 2)
        ba = ungrouped(gdn.in_proj_ba, groups, [group, group])
    else:
        qkvz, ba = fused(gdn.in_proj_qkv, gdn.in_proj_z), fused(gdn.in_proj_b, gdn.in_proj_a)
    return {
        "in_proj_qkvz": qkvz,
        "in_proj_ba": ba,
        "conv_weight": gdn.conv1d.weight[:, 0],
        "a_log": gdn.A_log,
        "dt_bias": gdn.dt_bias,
        "norm_weight": gdn.norm.weight,
        "out_proj": gdn.out_proj.weight,
    }


def attention_weights(attention):
    norms = {name: getattr(attention, name).weight for name in ("q_norm", "k_norm") if hasattr(attention, name)}
    qkv = fused(attention.q_proj, attention.k_proj, attention.v_proj)
    return {"qkv_proj": qkv, "o_proj": attention.o_proj.weight, **norms}


def ffn_weights(ffn):
    if not hasattr(ffn, "experts"):
        return {"gate_up_proj": fused(ffn.gate_proj, ffn.up_proj), "down_proj": ffn.down_proj.weight}
    weights = {"router": ffn.gate.weight, **dict(ffn.experts.named_parameters())}
    if hasattr(ffn, "shared_expert"):
        weights["shared_gate"] = ffn.shared_expert_gate.weight
        weights |= {f"shared.{key}": weight for key, weight in ffn_weights(ffn.shared_expert).items()}
    return weights


def converted(theirs):
    blocks, norms = [], []
    for layer in theirs.model.layers:
        is_gdn = hasattr(layer, "linear_attn")
        mixer = gdn_weights(layer.linear_attn) if is_gdn else attention_weights(layer.self_attn)
        blocks += [mixer, ffn_weights(layer.mlp)]
        norms += [layer.input_layernorm, layer.post_attention_layernorm]
    return {
        "embedding.weight": theirs.model.embed_tokens.weight,
        "head.weight": theirs.lm_head.weight,
        **{f"blocks.{i}.{key}": weight for i, block in enumerate(blocks) for key, weight in block.items()},
        **{f"norms.{i}.weight": norm.weight for i, norm in enumerate([*norms, theirs.model.norm])},
    }


@cache
@torch.no_grad()
def their_side(name):
    """Their model, some prefixes of one sequence, and their logits at the end of each."""
    model_type, sizes = MODELS[name]
    config = AutoConfig.for_model(model_type, **(COMMON | sizes))
    theirs = randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager")).eval()
    (ids,) = random_sequences(max(LENGTHS))
    logits = theirs(ids[None], use_cache=False).logits[0]
    return theirs, [ids[:length] for length in LENGTHS], logits[[length - 1 for length in LENGTHS]]


def ours_like(theirs, runner=run_reference):
    model = build(shard(import_config(theirs.config.to_dict() | {"dtype": None}, "small")), runner)
    model.load_state_dict(converted(theirs))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_parameter_count_equal_transformers(name):
    theirs, prefixes, expected = their_side(name)
    ours = ours_like(theirs)
    assert sum(weight.numel() for weight in ours.parameters()) == theirs.num_parameters()
    assert relative_error(prefill(ours, prefixes), expected) < TOLERANCE


def test_logits_equal_transformers_with_grouped_gemm_experts():
    def runner(block, op, args):
        return (grouped_experts if op.name == "moe" else op.reference)(*args)

    theirs, prefixes, expected = their_side("qwen3.5-moe")
    assert relative_error(prefill(ours_like(theirs, runner), prefixes), expected) < TOLERANCE


def test_the_comparison_notices_a_mistake_in_any_weight():
    theirs, prefixes, expected = their_side("qwen3.5-moe")
    ours = ours_like(theirs)
    [(_, batch)] = ours.prepare((LENGTHS[2],))
    for name, weight in ours.named_parameters():
        right = weight.clone()
        weight.copy_(right.roll(1, -1))
        assert relative_error(ours(prefixes[2], batch), expected[2:3]) > 10 * TOLERANCE, name
        weight.copy_(right)
