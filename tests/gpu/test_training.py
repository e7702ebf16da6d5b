"""Run with `make test-gpu`. The first run compiles the scans' backward passes, which takes several minutes."""

import pytest
import torch

import layersim
from layersim.backends import find_backend
from layersim.measure.workers.worker import quiet
from layersim.ops import OPS
from layersim.ops.base import Sampler
from layersim.planning.modes.train import HEAVY_LOSS
from layersim.spec.calls import Shape
from layersim.step.target import local_gpu
from scripts import check_reference

pytestmark = pytest.mark.gpu
SMALL = {"model": "qwen35-0.8b", "mode": "train"}
MIXER_OPS = "ssd kda comba dplr comba_inputs token_mix dplr_inputs dplr_norm conv gated_norm group_norm group_squares"
MIXER_OPS += " relu2 moe_relu2 route_sigmoid moe_add"


def share(result, op):
    return sum(row.ms for row in result.ops if row.op == op) / result.compute_ms


def passed(verdicts):
    print(sum(v.status == "passed" for v in verdicts), "backends; largest error", max(v.error or 0 for v in verdicts))
    assert [verdict for verdict in verdicts if verdict.status == "failed"] == []
    return {(verdict.op, verdict.backend) for verdict in verdicts if verdict.status == "passed"}


def test_every_backend_that_trains_has_the_references_gradients():
    assert passed(layersim.verify(mode="train")) >= {("gdn", "fla"), ("gdn", "flash_qla"), ("loss", "liger")}


@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_the_other_mixers_match_their_references(mode):
    found = passed(layersim.verify(mode=mode, ops=MIXER_OPS.split()))
    assert found >= {("kda", "fla"), ("comba", "fla"), ("dplr", "fla"), ("ssd", "mamba_ssm")}


@pytest.mark.parametrize("held", [64, 16])
def test_experts_without_a_token_get_exactly_zero(held):
    shape = Shape.of(8, hidden=256, width=128, experts=64, held=held, top_k=2)
    args = OPS["moe"].sample(shape, Sampler(torch.device("cuda"), torch.bfloat16))
    # Freed memory is what an unwritten result would hold.
    torch.full((2**26,), torch.nan, device="cuda", dtype=torch.bfloat16)
    leaves = [arg.requires_grad_() for arg in args[:4]]
    with torch.enable_grad():
        found = torch.autograd.grad(find_backend("moe", "torch").runner(training=True)(*args).square().sum(), leaves)
    idle = [expert for expert in range(held) if expert + args[5] not in args[4]]
    assert idle
    assert all(gradient.isfinite().all() for gradient in found)
    assert not found[1][idle].any() and not found[2][idle].any()


@pytest.mark.parametrize("estimate", [False, True], ids=["measured", "estimated"])
def test_the_reference_runs_are_met(estimate):
    """The estimate reads what the measurements have just stored, beside the shipped data."""
    if not (rows := check_reference.reference_rows(local_gpu(quiet).key, "train")):
        pytest.skip("the training runs are from an H200")
    results = {row["run"]: check_reference.replay(row, estimate).to_dict() for row in rows}
    print({run: (result["compute_ms"], result["memory_gib"]["peak"]) for run, result in results.items()})
    assert list(check_reference.training_misses(rows, results)) == []


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("preset", ["train", "transformers"])
def test_nearly_all_of_a_step_is_attributed(preset, checkpoint):
    result = layersim.simulate(**SMALL, preset=preset, checkpoint=checkpoint)
    backward = next(row for row in result.ops if (row.op, row.phase) == ("gdn", "backward"))
    assert any("bwd" in kernel.name for kernel in backward.kernels)
    assert share(result, "unattributed") < 0.02
    assert share(result, "autograd") < 0.1
    assert ("recompute" in result.phases_ms) == checkpoint


def test_the_transformers_preset_leaves_pytorchs_choice_of_attention_alone():
    layersim.simulate(**SMALL, preset="transformers", seqlens=2048)
    result = layersim.simulate(**SMALL, preset="transformers", seqlens=2048, backends={"attention": "torch"})
    assert any("cudnn" in kernel.name for row in result.ops if row.op == "attention" for kernel in row.kernels)


@pytest.mark.parametrize("model", ["qwen35-0.8b", "qwen35-2b"])
def test_a_default_measurement_agrees_with_all_layers(model):
    default, whole = (layersim.simulate(model, mode="train", layers=layers) for layers in (None, "all"))
    print(model, f"{default.compute_ms:.2f} against {whole.compute_ms:.2f} ms", default.load, default.notes)
    assert default.memory_gib.peak == pytest.approx(whole.allocated_gib, rel=0.1)
    assert default.compute_ms == pytest.approx(whole.compute_ms, rel=0.03)


def test_a_period_that_its_loss_throttles_warns():
    period, whole = (layersim.simulate("qwen35-2b", mode="train", layers=layers) for layers in ("period", "all"))
    print(f"{period.compute_ms:.2f} against {whole.compute_ms:.2f} ms", period.load, whole.load)
    assert HEAVY_LOSS in period.warnings
    assert HEAVY_LOSS not in whole.warnings


def test_122b_is_measured_on_one_card_and_its_whole_rank_does_not_fit():
    result = layersim.simulate("qwen35-122b", tp=4, mode="train")
    print(f"{result.total_ms:.0f} ms, MFU {result.mfu:.1%}, {result.allocated_gib:.1f} GiB held, {result.memory_gib}")
    assert (result.source, result.fits) == ("measured", False)
    assert result.memory_gib.peak > 4 * result.memory_gib.weights - 1 > 200


def test_one_period_of_122b_trains_in_under_70_gib():
    assert layersim.simulate("qwen35-122b", tp=4, mode="train", layers="period").allocated_gib < 70


@pytest.mark.parametrize("dtype", ["fp8-tensor", "fp8-row"])
def test_fp8_training_is_right_and_speeds_up_large_projections(dtype):
    step = {"model": "llama31-8b", "mode": "train"}
    assert ("linear_fp8_dynamic", "compile") in passed(layersim.verify(**step, dtype=dtype, ops=["linear"]))
    plain, fp8 = (layersim.simulate(**step, dtype=each, layers=4) for each in ("bf16", dtype))
    assert share(fp8, "linear") * fp8.compute_ms < 0.9 * share(plain, "linear") * plain.compute_ms
