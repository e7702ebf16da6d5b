"""The time and memory of training when weights, experts or sequences are split, or layers are recomputed."""

import json
from collections import Counter
from functools import partial

import pytest

import layersim
from layersim.ops import COLLECTIVES
from layersim.planning.modes import plan_of
from layersim.planning.training.flops import model_flops
from layersim.planning.training.sharing import weight_collectives
from layersim.spec.cards import GIB
from layersim.spec.request.options import make_request
from layersim.spec.results.saved import read_result

train = partial(layersim.simulate, mode="train", gpu="h200", seqlens=4096)
llama = partial(train, "llama31-8b")
LAYER_GIB, HEAD_GIB = 2 * 4096 * (6144 + 4096 + 3 * 14336 + 2) / GIB, 2 * 4096 * 128256 / GIB


def traffic(result):
    return {(row.op, row.phase): row.calls for row in result.ops if row.block == "replicas"}


def test_selective_checkpointing_lies_between_none_and_full(tmp_path):
    steps = [llama(dp=8, fsdp=True, batch=2, checkpoint_policy=each) for each in ("none", "selective", "full")]
    assert (
        steps[0].total_ms
        < steps[1].total_ms
        < steps[2].total_ms
        == llama(dp=8, fsdp=True, batch=2, checkpoint=True).total_ms
    )
    assert steps[0].memory_gib.peak > steps[1].memory_gib.peak > steps[2].memory_gib.peak
    (path := tmp_path / "run.json").write_text(json.dumps(steps[1].to_dict()))
    assert "selectively checkpointed" in read_result(path).training_options.describe()


def test_fsdp_holds_whole_only_the_layers_that_run_or_are_fetched():
    whole, sharded = llama().memory_gib, llama(dp=8, fsdp=True).memory_gib
    # The peak is in the loss, while the last layer is fetched for its backward pass.
    assert sharded.weights == pytest.approx(whole.weights / 8 + HEAD_GIB + LAYER_GIB)
    # Wherever the peak is, it has at most two layers and two layers' gradients, of which the head is the largest.
    short = llama(dp=8, fsdp=True, checkpoint=True, accumulate=2, seqlens=2048).memory_gib
    assert short.gradients >= whole.weights / 8
    assert short.weights + short.gradients < whole.weights / 4 + 2 * HEAD_GIB + 2 * LAYER_GIB


def test_with_fsdp_a_pipeline_stage_stays_whole_and_splits_its_optimizer():
    plain, sharded = (llama(pp=2, dp=4, accumulate=4, fsdp=fsdp) for fsdp in (False, True))
    for whole, split in zip(plain.stages, sharded.stages, strict=True):
        assert split.memory_gib.optimizer == pytest.approx(whole.memory_gib.optimizer / 4)
        assert split.memory_gib.weights == pytest.approx(whole.memory_gib.weights * 1.25)
    (messages,) = traffic(plain).values()
    assert traffic(sharded) == {("all_gather", "forward"): messages, ("reduce_scatter", "backward"): messages}


moe = partial(train, "qwen3-30b")
EXPERT_GIB = 2 * 48 * 128 * 3 * 2048 * 768 / GIB


def test_experts_are_reduced_and_split_only_over_their_own_copies():
    dense_gib = moe().memory_gib.weights - EXPERT_GIB
    one_copy, two_copies = (moe(dp=dp, expert_ranks=8, fsdp=True) for dp in (8, 16))
    assert one_copy.memory_gib.optimizer == pytest.approx(2 * (EXPERT_GIB / 8 + dense_gib / 8))
    assert two_copies.memory_gib.optimizer == pytest.approx(2 * (EXPERT_GIB / 16 + dense_gib / 16))
    assert two_copies.phases_ms["optimizer"] == pytest.approx(one_copy.phases_ms["optimizer"] / 2, rel=0.02)
    assert traffic(two_copies)["reduce_scatter", "backward"] == traffic(one_copy)["reduce_scatter", "backward"] + 48
    # Two ranks on two nodes sum an eighth of the experts, so each sends half of that twice. The rest is small.
    slow = moe(dp=16, expert_ranks=8, inter_node_bandwidth=0.01)
    assert slow.training.dp_traffic_ms == pytest.approx((EXPERT_GIB + dense_gib) / 8 * GIB / 1e7 * 1e3, rel=1e-3)


@pytest.mark.parametrize(
    ("layout", "sent"),
    [
        ({"dp": 8, "expert_ranks": 8}, {"dispatch": "combine", "combine": "dispatch"}),
        ({"cp": 2}, {"all_gather": "reduce_scatter"}),
    ],
    ids=["experts", "cp"],
)
def test_each_exchange_is_recomputed_and_has_its_mirror_in_the_backward_pass(layout, sent):
    plan = plan_of(make_request("qwen3-30b", mode="train", checkpoint=True, **layout))
    found = Counter((call.phase, COLLECTIVES[call.op].family) for call in plan.collectives)
    phases = {"forward": sent, "recompute": sent, "backward": sent.values()}
    assert found == {(phase, op): len(plan.layers) for phase, ops in phases.items() for op in ops}


@pytest.mark.parametrize("layout", [{"cp": 4}, {"tp": 2, "dp": 2, "expert_ranks": 4, "routing": "skewed"}], ids=str)
def test_mfu_counts_the_same_flops_for_a_token_in_every_layout(layout):
    whole, split = (plan_of(make_request("qwen35-35b", mode="train", **each)) for each in ({}, layout))
    assert model_flops(split) * layout.get("cp", 1) * layout.get("tp", 1) == pytest.approx(model_flops(whole))


def test_cp_ranks_share_all_gradients():
    def sent(**layout):
        return list(weight_collectives(plan_of(make_request("llama31-8b", mode="train", fsdp=True, **layout))))

    assert sent(cp=2, dp=4) == sent(dp=8)
