"""The mixers' blocks against transformers and fla, and against themselves when packed, chunked and sharded."""

import json
from pathlib import Path

import pytest
import torch
from transformers import Mamba2Config, NemotronHConfig, NemotronHForCausalLM
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from layersim.blocks.base import BuildContext
from layersim.blocks.model import BLOCKS
from layersim.planning.modes import Prefill
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.huggingface import import_config
from layersim.spec.models.mixers import with_mixer
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.values import Values
from tests.blocks.small import HYBRID, build, passes_of, prefill, random_sequences, randomised, watch
from tests.blocks.test_ranks import prefill_together
from tests.ops.compare import relative_error, sampler

FLA_LAYERS = json.loads((Path(__file__).parents[1] / "data" / "fla_parameters.json").read_text())["layers"]
NEW_MIXERS = pytest.mark.parametrize("mixer", ["kda", "comba", "dplr", "ssd"])


def only(block, hidden=40):
    sizes = {"name": "one", "hidden": hidden, "layers": 2, "vocab": 96}
    return ModelConfig.model_validate(sizes | {"blocks": {"mixer": block}, "pattern": [["mixer"]]})


def ssd_weights(mixer):
    return {
        "in_proj": mixer.in_proj.weight,
        "conv_weight": mixer.conv1d.weight[:, 0],
        "conv_bias": mixer.conv1d.bias,
        "a_log": mixer.A_log,
        "dt_bias": mixer.dt_bias,
        "skip": mixer.D,
        "norm_weight": mixer.norm.weight,
        "out_proj": mixer.out_proj.weight,
    }


def test_the_ssd_block_and_its_gradients_equal_transformers_mamba2_mixer():
    sizes = {"hidden_size": 24, "num_heads": 4, "head_dim": 12, "n_groups": 1, "state_size": 8, "chunk_size": 16}
    config = Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=96)
    theirs = randomised(Mamba2Mixer(config, 0)).eval()
    model = build(shard(import_config(json.loads(config.to_json_string()), "mamba2")))
    block, [(_, batch)] = model.blocks[0].requires_grad_(), passes_of(model, random_sequences(1, 70, 9))
    block.load_state_dict(ssd_weights(theirs))
    x = sampler().normal(80, 24)
    ours, expected = block(x, batch), torch.cat([theirs(part[None])[0] for part in x.split(batch.lengths)])
    assert relative_error(ours, expected) < 1e-4
    (ours * x).sum().backward()
    (expected * x).sum().backward()
    for name, weight in ssd_weights(theirs).items():
        right = (theirs.conv1d.weight.grad[:, 0] if name == "conv_weight" else weight.grad).flatten()[None]
        assert relative_error(getattr(block, name).grad.flatten()[None], right) < 1e-3, name


@torch.no_grad()
def test_a_nemotron_h_with_experts_gives_transformers_logits():
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
    widths = {"intermediate_size": 48, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = NemotronHConfig(
        hidden_size=40, vocab_size=96, hybrid_override_pattern="M*EM-", **mamba | experts | widths | heads
    )
    theirs = randomised(NemotronHForCausalLM(config)).eval()
    body, ours = theirs.base_model, build(shard(import_config(json.loads(config.to_json_string()), "nemotron")))
    weights = {"embedding.weight": theirs.get_input_embeddings().weight, "head.weight": theirs.lm_head.weight}
    for place, norm in enumerate([*(layer.norm for layer in body.layers), body.norm_f]):
        weights[f"norms.{place}.weight"] = norm.weight

    def mlp(ffn, prefix=""):
        return {f"{prefix}up_proj": ffn.up_proj.weight, f"{prefix}down_proj": ffn.down_proj.weight}

    first, attention, moe, second, dense = (layer.mixer for layer in body.layers)
    qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    router = {"router": moe.gate.weight, "choice_bias": moe.gate.e_score_correction_bias.copy_(torch.arange(8) / 20)}
    routed = {"up_proj": moe.experts.up_proj, "down_proj": moe.experts.down_proj}
    blocks = (
        ssd_weights(first),
        {"qkv_proj": qkv, "o_proj": attention.o_proj.weight},
        router | routed | mlp(moe.shared_experts, "shared."),
        ssd_weights(second),
        mlp(dense),
    )
    weights |= {f"blocks.{place}.{key}": weight for place, block in enumerate(blocks) for key, weight in block.items()}
    ours.load_state_dict(weights)
    sequences = random_sequences(2, 70, 9)
    expected = torch.stack([theirs(ids[None], use_cache=False).logits[0, -1] for ids in sequences])
    assert relative_error(prefill(ours, sequences, chunk=32), expected) < 1e-4


@pytest.mark.parametrize("recorded", FLA_LAYERS, ids=lambda recorded: f"{recorded['layer']}-{recorded['hidden']}")
def test_parameter_counts_equal_those_of_flas_layers(recorded):
    config = only(recorded["block"], recorded["hidden"])
    context, spec = BuildContext(shard(config), torch.device("meta"), torch.bfloat16, Values()), config.blocks["mixer"]
    block = BLOCKS[spec.type](context, "mixer", spec)
    assert sum(weight.numel() for weight in block.parameters()) == recorded["parameters"]


@NEW_MIXERS
def test_packed_and_chunked_sequences_give_what_each_gives_alone(mixer):
    model, sequences = randomised(build(shard(with_mixer(HYBRID, mixer)))), random_sequences(1, 70, 2, 9)
    alone = torch.cat([prefill(model, [sequence]) for sequence in sequences])
    assert relative_error(prefill(model, sequences), alone) < 1e-4
    assert relative_error(prefill(model, sequences, chunk=24), alone) < 1e-4


@NEW_MIXERS
def test_every_weight_of_a_mixer_gets_a_gradient(mixer):
    model = randomised(build(shard(with_mixer(HYBRID, mixer)))).requires_grad_()
    prefill(model, random_sequences(5, 40)).square().sum().backward()
    # The second, since the first DPLR layer has no other values to blend with.
    for name, weight in model.blocks[4].named_parameters():
        assert 0 < weight.grad.norm() < torch.inf, name


def test_later_dplr_layers_blend_in_the_first_layers_values():
    seen = []
    prefill(randomised(build(shard(with_mixer(HYBRID, "dplr")), watch("dplr_inputs", seen))), random_sequences(9))
    (first, first_result), (second, _) = seen
    assert second[4] is first[3] is not second[3]
    assert torch.equal(first_result[1], first[3])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_ssd_ranks_end_with_the_unsharded_logits(groups):
    config = only({"type": "ssd", "heads": 8, "head_dim": 6, "groups": groups, "state_dim": 8})
    whole, sequences, models = randomised(build(shard(config))), random_sequences(1, 70, 9), []
    for index in range(2):

        def mine(weight, *sections, index=index):
            """B and C, of 8 channels for a single group, are then whole on every rank."""
            return torch.cat([p if len(p) == 8 and groups == 1 else p.chunk(2)[index] for p in weight.split(sections)])

        weights, xbc = whole.state_dict(), (48, 8 * groups, 8 * groups)
        for key, weight in weights.items():
            if key.endswith("in_proj"):
                weights[key] = torch.cat([mine(weight[:-8], 48, *xbc), weight[-8:].chunk(2)[index]])
            elif "conv" in key:
                weights[key] = mine(weight, *xbc)
            elif not key.startswith("norms"):
                weights[key] = weight.chunk(2, dim=int(key.endswith("out_proj")))[index]
        models.append(build(shard(config, Parallelism(2), index=index)))
        models[-1].load_state_dict(weights)
    for logits in prefill_together(models, sequences, chunk=48):
        assert relative_error(logits, prefill(whole, sequences)) < 1e-4
    widths = [
        call.shape["width"] for call in Prefill().plan(shard(config, Parallelism(2)), (("mixer",),), (16,)).collectives
    ]
    assert widths[1:-1] == ([1, 40] if groups == 1 else [40])
