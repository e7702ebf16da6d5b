"""The mixers through the public functions."""

import pytest
import torch
from typer.testing import CliRunner

import layersim
from layersim import LayersimError
from layersim.backends import find_backend
from layersim.blocks.base import BuildContext
from layersim.cli import app
from layersim.measure.op.inputs import shape_of
from layersim.ops import OPS
from layersim.planning.modes import plan_of
from layersim.spec.calls import Shape
from layersim.spec.models.precision import Precision
from layersim.spec.request.options import make_request
from tests.ops.compare import CPU, sampler
from tests.ops.mixer_cases import SSD


@pytest.mark.parametrize(("model", "count"), [("mamba2-2.7b", 2_702_599_680), ("nemotron-h-56b", 56_324_350_464)])
def test_parameters_are_those_counted_from_the_config_json(model, count):
    assert layersim.show(model, tp=2).parameters == count


def test_mixers_are_compared_with_their_parameters_even_without_measurements():
    mixers, unseen = ["gdn", "kda", "attention"], "my.own:kernel"
    gdn, kda, attention = layersim.compare("qwen35-9b", mixer=mixers, backends={"kda": unseen}, gpu="h200").variants
    assert (gdn.parameters, gdn.speedup) == (8_953_803_264, 1)
    assert kda.parameters == layersim.show("qwen35-9b", mixer="kda").parameters
    assert "no measurements" in kda.error
    assert "gdn" not in {row.op for row in attention.result.ops}
    options = "--mixer", ",".join(mixers), "--backend", f"kda={unseen}", "--gpu", "h200"
    table = CliRunner().invoke(app, ["compare", "qwen35-9b", *options]).stdout
    assert all(f"{variant.parameters:,}" in table for variant in (gdn, kda, attention))


def test_the_chunk_size_reaches_the_scan():
    plan = plan_of(make_request("mamba2-2.7b", ssd_chunk="64"))
    assert {call.shape["chunk_size"] for call in plan.calls if call.op == "ssd"} == {64}


@pytest.mark.parametrize(("mixer", "fp8_gemms"), [("kda", 2), ("comba", 2), ("dplr", 4), ("ssd", 2)])
def test_fp8_quantises_the_large_projections(mixer, fp8_gemms):
    plan = plan_of(make_request("qwen35-9b", mixer=mixer, dtype="fp8-row"))
    assert sum((call.block, call.op) == (mixer, "linear_fp8") for call in plan.calls) == 3 * fp8_gemms


@pytest.mark.parametrize("mixer", ["kda", "comba", "dplr", "ssd"])
def test_initialised_mixers_make_the_planned_calls_and_stay_finite(mixer):
    request, calls = make_request("tiny", mixer=mixer, seqlens="40+9", chunk=32), []

    def runner(block, op, args):
        calls.append((block, op.name, op.shape(*args)))
        return op.reference(*args)

    plan = plan_of(request)
    model = plan.mode.build(
        BuildContext(plan.rank, CPU, torch.bfloat16, request.values, runner, Precision("bf16")), plan.layers
    )
    assert all(model(*each).isfinite().all() for each in model.initialise().prepare(plan.seqlens, plan.chunk))
    assert calls == [(call.block, call.op, call.shape) for call in plan.calls]


def test_verify_finds_sizes_for_an_op_that_the_default_model_lacks():
    verdicts = layersim.verify(ops=["kda", "squash"], device="cpu")
    found = {(verdict.op, verdict.backend): verdict.status for verdict in verdicts}
    assert found == {
        ("kda", "torch"): "passed",
        ("kda", "fla"): "skipped",
        ("kda", "vllm"): "skipped",
        ("squash", "torch"): "passed",
    }


def test_a_forward_only_scan_refuses_inputs_that_want_gradients():
    x, *rest = OPS["ssd"].sample(Shape.of(8, **SSD), sampler())
    with pytest.raises(LayersimError, match="no backward pass; use mamba_ssm"):
        find_backend("ssd", "vllm").run.__wrapped__(x.requires_grad_(), *rest)


def test_open_attention_has_as_many_keys_as_rows_unless_told():
    dims = (("batch", 1), ("heads", 2), ("kv_heads", 2), ("head_dim", 8), ("masked", 0), ("causal", 0))
    assert shape_of("open_attention", dims, (300,))["keys"] == 300
    assert shape_of("open_attention", (*dims, ("keys", 7)), (300,))["keys"] == 7


def test_the_errors_of_two_chunk_sizes_do_not_cancel():
    _, other = layersim.compare("mamba2-2.7b", gpu="h200", ssd_chunk=[256, 128]).variants
    (scan,) = (row for row in other.result.ops if row.op == "ssd")
    assert other.interval[1] / other.speedup - 1 > scan.error_ms / other.result.total_ms


@pytest.mark.parametrize("mode", ["prefill", "train"])
@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_an_unaligned_projection_is_estimated_from_unaligned_ones(gpu, mode):
    """mamba2-2.7b's is 5,416 wide at TP 2, 2,836 at TP 4, which was measured, and 1,546 at TP 8."""

    def over_roofline(tp):
        rows = layersim.simulate("mamba2-2.7b", tp=tp, gpu=gpu, mode=mode).ops
        row = next(row for row in rows if (row.op, row.block, row.phase) == ("linear", "ssd", "forward"))
        return row.ms / row.roofline_ms

    assert over_roofline(8) == pytest.approx(over_roofline(4), rel=0.15)
    assert over_roofline(2) < 2 < over_roofline(4)
