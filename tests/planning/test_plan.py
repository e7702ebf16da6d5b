import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from layersim.ops import COLLECTIVES, OPS
from layersim.planning.modes import Prefill, Train
from layersim.spec.calls import Call
from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.training import Training
from tests.blocks.small import HYBRID, build, run

# Counted from Qwen's configs: the text model, without vision tower and multi-token prediction.
PARAMETERS = {
    "qwen35-397b": 396_346_350_336,
    "qwen35-122b": 122_111_526_912,
    "qwen35-35b": 34_660_610_688,
    "qwen35-27b": 26_895_998_464,
    "qwen35-9b": 8_953_803_264,
    "qwen35-4b": 4_205_751_296,
    "qwen35-2b": 1_881_825_088,
    "qwen35-0.8b": 752_393_024,
}


def period_plan(name, seqlens=(128,), chunk=None, tp=1, ep=False):
    config = load_model(name)
    return Prefill().plan(shard(config, Parallelism(tp, ep)), config.period(), seqlens, chunk)


def scaled_calls(plan):
    counts = Counter(plan.calls + plan.collectives)
    return {call: count * plan.scales[call.block] for call, count in counts.items()}


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS.items())
def test_parameter_counts(name, parameters):
    assert period_plan(name).total.parameters == parameters


@pytest.mark.parametrize(
    ("name", "layers", "tp", "ep"), [("qwen35-4b", 32, 1, False), ("qwen35-35b", 40, 4, True), ("tiny", 7, 2, False)]
)
def test_the_scaled_period_equals_all_layers(name, layers, tp, ep):
    config = load_model(name).model_copy(update={"layers": layers})
    period, whole = (
        Prefill().plan(shard(config, Parallelism(tp, ep)), built, (100, 30), 96)
        for built in (config.period(), config.layer_list())
    )
    assert len(period.layers) == 4
    assert set(whole.scales.values()) == {1}
    assert scaled_calls(period) == pytest.approx(scaled_calls(whole))
    assert period.whole == whole.whole
    assert period.total == whole.built


@pytest.mark.parametrize(("tp", "kv_heads"), [(1, 2), (2, 1), (8, 1)])
def test_cache_bytes(tp, kv_heads):
    """122B has 12 attention layers and 36 GDN layers. 1,000 tokens take 63 pages of 16."""
    total = period_plan("qwen35-122b", (4096, 1000), tp=tp).total
    assert total.kv_bytes == 12 * (4096 + 1008) * kv_heads * 2 * 256 * 2
    recurrent, conv = 64 * 128 * 128 * 4, 3 * (16 + 16 + 64) * 128 * 2
    assert total.state_bytes == 36 * 2 * (recurrent + conv) // tp


def test_weights_are_bf16_but_for_a_log():
    assert period_plan("qwen35-122b").total.weight_bytes == 2 * PARAMETERS["qwen35-122b"] + 2 * 36 * 64


def test_two_all_reduces_a_layer_one_for_the_embedding_and_a_gather_of_logits():
    assert period_plan("qwen35-122b").collectives == ()
    plan, found = period_plan("qwen35-122b", (100, 28), tp=4), Counter()
    for call in plan.collectives:
        found[call.op, COLLECTIVES[call.op].bytes(call.shape)] += plan.scales[call.block]
    assert found == {("all_reduce", 128 * 3072 * 2): 2 * 48 + 1, ("all_gather", 2 * 248_320 * 2): 1}


def test_the_plan_lists_the_calls_that_a_real_step_makes():
    def runner(block, op, args):
        calls.append(Call(block, op.name, op.shape(*args)))
        return op.reference(*args)

    calls, rank = [], shard(HYBRID, Parallelism(2, ep=True), index=1)
    model = build(rank, runner, torch.bfloat16).initialise()
    run(model, model.prepare((20, 5), 16))
    plan = Prefill().plan(rank, HYBRID.layer_list(), (20, 5), 16)
    assert list(plan.calls) == [call for call in calls if call.op in OPS]
    assert list(plan.collectives) == [call for call in calls if call.op in COLLECTIVES]


def test_live_activations_follow_the_chunk_and_not_the_depth():
    config = load_model("qwen35-0.8b")
    peak_bytes = max(period_plan(config, (1024,)).live_bytes)
    assert peak_bytes >= 1024 * 3 * 3584 * 2  # the MLP's gate, up and their product
    assert max(Prefill().plan(shard(config), config.layer_list(), (1024,)).live_bytes) == peak_bytes
    assert max(period_plan(config, (4096,), 1024).live_bytes) == peak_bytes


def test_planning_does_not_import_dynamo():
    """Importing it takes seconds."""
    code = """
import sys

from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.planning.modes import Prefill

for config in map(load_model, ["qwen35-122b", "qwen35-4b"]):
    Prefill().plan(shard(config, Parallelism(4)), config.period(), (100, 30), 64)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2], timeout=120)


def test_planning_16m_tokens_is_as_quick_as_planning_128():
    config = load_model("qwen35-397b")

    def cpu_seconds(tokens):
        start = time.thread_time()
        period_plan(config, (tokens,))
        return time.thread_time() - start

    short, long = (min(cpu_seconds(tokens) for _ in range(3)) for tokens in (128, 2**24))
    assert long < 2 * short + 0.02


@pytest.mark.parametrize(("fsdp", "shards"), [(False, 1), (True, 8)])
def test_a_replica_accumulates_and_updates_only_the_gradients_that_it_keeps(fsdp, shards):
    config = load_model("qwen35-9b")
    plan = Train(Training(accumulate=4)).plan(shard(config, Parallelism(dp=8, fsdp=fsdp)), config.period(), (8,))
    added, updated = (
        sum(plan.repeats(call) * call.shape.tokens for call in plan.calls if call.op == op)
        for op in ("accumulate", "optimizer")
    )
    assert updated == PARAMETERS["qwen35-9b"] / shards
    assert added == 3 * updated


def test_a_new_modes_calls_cannot_be_stored_as_a_prefills():
    class Decode(Prefill):
        name = "decode"

    plan = Decode().plan(shard(HYBRID), HYBRID.period(), (8,))
    assert {call.phase for call in plan.calls} == {"decode"}
    assert plan.block_calls == plan.calls
