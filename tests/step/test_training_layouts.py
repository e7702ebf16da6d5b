"""The time and memory of training when weights, experts or sequences are split, or layers are recomputed."""

import json
from functools import partial

import pytest

import layersim
from layersim.spec.cards import GIB
from layersim.spec.results.saved import read_result

train = partial(layersim.simulate, mode="train", gpu="h200", seqlens=4096)
llama = partial(train, "llama31-8b")
LAYER_GIB, HEAD_GIB = 2 * 4096 * (6144 + 4096 + 3 * 14336 + 2) / GIB, 2 * 4096 * 128256 / GIB


def traffic(result):
    return {(row.op, row.phase): row.calls for row in result.ops if row.block == "replicas"}


def test_selective_checkpointing_lies_between_none_and_full(tmp_path):
    steps = [llama(dp=8, fsdp=True, batch=2, checkpoint_policy=each) for each in (None, "selective", "full")]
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
