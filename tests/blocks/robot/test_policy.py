"""A robot model's stages against transformers' layers and against the formulas of their papers."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers

import layersim
from layersim.blocks.base import BuildContext
from layersim.blocks.fp8 import Fp8Matrix
from layersim.blocks.robot.parts import Scene
from layersim.blocks.robot.policy import Policy
from layersim.ops.fp8.quantize import dequantized
from layersim.planning.modes import RobotCall
from layersim.spec.models.catalog import load_model
from layersim.spec.models.precision import Precision
from layersim.spec.request.parallelism import shard
from layersim.spec.request.values import Values
from tests.blocks.small import randomised
from tests.ops.compare import CPU, relative_error
from tests.spec.models.robots import ATTENTION, DIT, EXPERT, small_robot

PREFIXES = {"groot-n1.5": 296, "groot-n1.6": 110, "groot-n1.7": 90, "pi0": 816, "pi0.5": 968, "lingbot-vla": 264}


def build(config, dtype=torch.float32, precision="bf16"):
    policy = Policy(
        BuildContext(
            shard(config),
            CPU,
            dtype,
            Values(),
            precision=Precision(precision),
            ops=RobotCall().ops(Precision(precision)),
        ),
        config,
    )
    policy = randomised(policy) if dtype == torch.float32 else policy.initialise()
    return policy, policy.prepare((config.prefix_tokens,))[0]


def rows(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size)))


def give(linears, weight, bias=None):
    """Our fused projection to transformers' separate ones."""
    sizes = [linear.out_features for linear in linears]
    for index, linear in enumerate(linears):
        linear.weight.copy_(weight.split(sizes)[index])
        if bias is not None:
            linear.bias.copy_(bias.split(sizes)[index])


@torch.no_grad()
def test_the_vision_stage_is_siglip_with_views_kept_apart():
    policy, _ = build(small_robot(DIT))
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, attn_implementation="eager")
    layer = transformers.models.siglip.modeling_siglip.SiglipEncoderLayer(config)
    (attention, mlp), own = policy.vision.blocks, layer.self_attn
    give([own.q_proj, own.k_proj, own.v_proj], attention.qkv_proj, attention.qkv_bias)
    give([own.out_proj], attention.o_proj, attention.o_bias)
    give([layer.mlp.fc1], mlp.up_proj, mlp.up_bias)
    give([layer.mlp.fc2], mlp.down_proj, mlp.down_bias)
    for theirs, ours in zip((layer.layer_norm1, layer.layer_norm2), policy.vision.norms, strict=True):
        theirs.load_state_dict({"weight": ours.weight, "bias": ours.bias[0]})
    x, last = rows(2, 8, 32), policy.vision.last_norm
    expected = F.layer_norm(layer(x, None), (32,), last.weight, last.bias[0], 1e-6)
    got = policy.vision(x.flatten(0, 1), Scene(policy.observation.patch_positions, groups=2))
    assert relative_error(got, expected.flatten(0, 1)) < 1e-5


def as_gemma(stack, hidden):
    sizes = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    model = transformers.GemmaModel(
        transformers.GemmaConfig(
            vocab_size=8, hidden_size=hidden, num_hidden_layers=2, **sizes, attn_implementation="eager"
        )
    )
    for index, layer in enumerate(model.layers):
        (attention, mlp), own = stack.blocks[2 * index : 2 * index + 2], layer.self_attn
        give([own.q_proj, own.k_proj, own.v_proj], attention.qkv_proj)
        give([own.o_proj], attention.o_proj)
        give([layer.mlp.gate_proj, layer.mlp.up_proj], mlp.up_proj)
        give([layer.mlp.down_proj], mlp.down_proj)
        layer.input_layernorm.weight.copy_(stack.norms[2 * index].weight)
        layer.post_attention_layernorm.weight.copy_(stack.norms[2 * index + 1].weight)
    model.norm.weight.copy_(stack.last_norm.weight)
    return model


@torch.no_grad()
def test_an_action_expert_is_gemma_over_the_language_models_cache():
    config = small_robot(EXPERT)
    policy, (_, batch) = build(config)
    count, prefix, actions = config.prefix_tokens, rows(config.prefix_tokens, 48), rows(5, 16)
    text = Scene(batch.positions)
    ours = policy.language(prefix, text)
    theirs = as_gemma(policy.language, 48)(
        inputs_embeds=prefix[None], attention_mask=torch.zeros(1, 1, count, count), use_cache=True
    )
    assert relative_error(ours, theirs.last_hidden_state[0]) < 1e-5
    expected = as_gemma(policy.action, 16)(
        inputs_embeds=actions[None],
        attention_mask=torch.zeros(1, 1, 5, count + 5),
        past_key_values=theirs.past_key_values,
    )
    got = policy.action(actions, Scene(policy.observation.action_positions, cached=text.cached))
    assert relative_error(got, expected.last_hidden_state[0]) < 1e-5


@pytest.mark.parametrize(("mask", "seen"), [("text", slice(4, None)), ("image", slice(4)), ("none", slice(None))])
def test_a_dit_block_modulates_and_sees_only_its_part_of_the_prefix(mask, seen):
    blocks = DIT["blocks"] | {"cross": ATTENTION | {"keys": "cross", "mask": mask}}
    norm = {"type": "layer", "weight": "none", "adaptive": "gated"}
    policy, _ = build(small_robot(DIT | {"blocks": blocks, "norm": norm, "final_norm": {"weight": "none"}}))
    (cross, mlp), modulation = policy.action.blocks, policy.action.norms[0].modulation
    x, time, prefix = rows(5, 32), rows(1, 16), rows(7, 48)

    scale, shift, gate = F.linear(time, modulation.weight_0, modulation.bias_0).chunk(3, dim=1)
    q = F.linear(F.layer_norm(x, (32,), eps=1e-6) * (1 + scale) + shift, cross.qkv_proj, cross.qkv_bias)
    k, v = F.linear(prefix[seen], cross.kv_proj, cross.kv_bias).chunk(2, dim=1)
    heads = zip(*(each.chunk(2, dim=1) for each in (q, k, v)), strict=True)
    mixed = torch.cat([(q @ k.T / 4).softmax(dim=1) @ v for q, k, v in heads], dim=1)
    total = x + gate * F.linear(mixed, cross.o_proj, cross.o_bias)
    inner = F.linear(F.layer_norm(total, (32,), eps=1e-6), mlp.up_proj, mlp.up_bias)
    total = total + F.linear(F.gelu(inner, approximate="tanh"), mlp.down_proj, mlp.down_bias)

    got = policy.action(x, Scene(torch.arange(5), time=time, prefix=prefix))
    assert relative_error(got, F.rms_norm(total, (32,), eps=1e-6)) < 1e-5


@pytest.mark.parametrize("action", [DIT, EXPERT], ids=["dit", "expert"])
@pytest.mark.parametrize("dtype", ["fp8-tensor", "fp8-row"])
def test_fp8_follows_the_bf16_model_of_the_same_weights(action, dtype):
    config = small_robot(action, vision_width=48)
    (small, step), (plain, _) = (build(config, torch.bfloat16, each) for each in (dtype, "bf16"))
    matrices = {name: m for name, m in small.named_modules() if isinstance(m, Fp8Matrix)}
    for matrix in matrices.values():
        matrix.scales.mul_(2)  # so that the blocks outweigh the biases
    wide = {name: dequantized(matrix.values, matrix.scales) for name, matrix in matrices.items()}
    plain.load_state_dict({name: wide.get(name, small.state_dict().get(name)) for name in plain.state_dict()})
    assert 0.002 < relative_error(small(*step), plain(*step)) < 0.15


@pytest.mark.parametrize(
    ("name", "stage", "count"),
    [
        ("groot-n1.5", "action", 550_386_688),
        ("groot-n1.6", "action", 1_091_722_240),
        ("groot-n1.7", "action", 1_091_722_240),
        ("groot-n1.5", "refiner", 201_433_088),
    ],
)
def test_parameters_equal_those_that_groot_prints(name, stage, count):
    assert layersim.show(name).stage_parameters[stage] == count


@pytest.mark.parametrize(("name", "prefix"), PREFIXES.items())
def test_in_fp8_tensor_only_padded_producers_feed_the_gemms(name, prefix):
    config = load_model(name)
    assert config.prefix_tokens == prefix
    config = config.model_copy(update={"steps": 1})
    calls = RobotCall().plan(shard(config), config.period(), (prefix,), None, Precision("fp8-tensor")).calls
    assert {call.shape.tokens % 64 for call in calls if call.op == "linear_fp8"} == {0}
    assert not {call.op for call in calls} & {"quantize", "swiglu", "swiglu_fp8"}
    assert Counter(call.op for call in calls)["padded_norm"] == 2 * config.layers


def test_only_the_action_stage_repeats_and_only_it_ignores_the_views():
    def calls(**options):
        result = layersim.simulate(small_robot(DIT), device="cpu", **options)
        assert sum(result.control.stages_ms.values()) == pytest.approx(result.compute_ms)
        assert (result.control.graph_ms, result.control.eager_hz) == (None, pytest.approx(1e3 / result.wall_ms))
        return {row.block: (row.calls, row.flops) for row in result.ops if row.op == "linear"}

    usual, longer, wider = calls(), calls(steps=6), calls(views=4)
    assert longer["action.mlp"] == tuple(3 * each for each in usual["action.mlp"])
    assert longer["vision.mlp"] == usual["vision.mlp"]
    assert wider["vision.mlp"][1] == 2 * usual["vision.mlp"][1]
    assert wider["action.mlp"] == usual["action.mlp"]
