"""Fused ops, checked against the same model without them and against kernels written by hand."""

from dataclasses import replace
from inspect import signature

import pytest
import torch

import layersim
from layersim.estimate import store
from layersim.estimate.records import MeasuredStep, Sample
from layersim.measure.modes import MEASURING
from layersim.measure.op.checking import check
from layersim.measure.step.job import Job
from layersim.measure.step.timing import stepper_for
from layersim.ops import OPS, find_op
from layersim.planning.fusion import fused_calls
from layersim.planning.modes import plan_of
from layersim.serving.setup import make_serving_setup
from layersim.spec.cards import CARDS, CPU
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.results.step import KernelRow
from layersim.spec.results.verdict import Verdict, Verdicts
from layersim.step.setup import make_setup
from layersim.step.store_points import series_of

OWN = "tests.fused_kernels"


def setup_of(backends, **options):
    return make_setup(make_request("tiny", backends=backends, **{"seqlens": (9, 2)} | options), CPU)


def fused_ops(setup):
    return {call.op for call in setup.plan.calls if "+" in call.op}


def everything_computed(setup):
    """The model's outputs, caches and gradients after a step."""
    stepper = stepper_for(Job(setup.plan, setup.request.values, CPU, setup.choice))
    outputs = stepper.outputs()
    caches = [cache for part in stepper.model.parts() for own in part.caches().values() for cache in own]
    return [each.float() for each in (*outputs, *caches)], [weight.grad for weight in stepper.model.parameters()]


@pytest.mark.parametrize(
    ("options", "asked", "called"),
    [
        ({"chunk": 4}, ["conv+gdn_inputs", "linear+swiglu", "moe+moe_sum", "attention_gate+linear"], None),
        ({"mode": "train", "checkpoint": True}, ["conv+gdn_inputs", "linear+swiglu+linear", "moe+moe_sum"], None),
        (
            {"mode": "decode", "draft": 1},
            ["conv+gdn+gated_norm", "route+moe+moe_sum"],
            ["conv_decode+gdn_decode+gated_norm", "route+moe+moe_add"],
        ),
        ({"dtype": "fp8-row"}, ["linear+swiglu", "moe+moe_sum"], ["linear_fp8+swiglu", "moe_fp8+moe_sum"]),
    ],
)
def test_a_fused_model_computes_what_the_plain_one_does(options, asked, called):
    fused = setup_of(dict.fromkeys(asked, "torch"), **options)
    assert fused_ops(fused) == set(called or asked)
    torch.testing.assert_close(everything_computed(fused), everything_computed(setup_of({}, **options)), rtol=0, atol=0)


def test_the_signature_lists_required_arguments_first_and_the_batch_once():
    def names(op):
        return " ".join(signature(find_op(op).reference).parameters)

    assert names("Conv + gdn_inputs") == "x weight cache batch ba a_log dt_bias key_heads key_dim bias halo"
    assert names("conv_decode+gdn_decode+gated_norm") == (
        "x weight cache batch ba a_log dt_bias pool z gated_norm_weight eps bias sigmoid"
    )
    assert "with gate_up from linear" in find_op("linear+swiglu").reference.__doc__
    assert find_op("swiglu+quantize") is OPS["swiglu_fp8"]
    assert "conv+nothing" not in OPS


@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_a_kernel_is_checked_against_the_composed_references(mode):
    op, calls = fused_calls(plan_of(make_request("tiny", mode=mode)), "linear+swiglu")
    shapes = [replace(calls[0][0].shape, tokens=20)]
    assert MEASURING[mode].check(op.name, f"{OWN}:linear_swiglu", shapes, CPU).status == "passed"
    wrong = MEASURING[mode].check(op.name, f"{OWN}:swapped_halves", shapes, CPU)
    assert wrong.status == "failed"
    assert "linear+swiglu(x, weight, bias=None)" in wrong.reason
    with pytest.raises(LayersimError, match=r"linear\+swiglu\(x, weight, bias=None\)"):
        check(op.name, f"{OWN}:too_few_arguments", shapes, CPU)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("conv+gdn", {}, "not consecutive: the result of conv goes to gdn_inputs"),
        ("linear+conv", {}, "also needed by gated_norm"),
        ("norm+linear", {}, "different blocks"),
        ("conv+gdn_inputs", {"mode": "decode"}, "this step has no gdn_inputs op"),
        ("linear+norm", {"tp": 2}, "not consecutive"),
        ("linear+route", {"routing": "balanced"}, "--routing balanced replaces the router's logits"),
        ("all_reduce+norm", {"tp": 2}, "under torchrun"),
    ],
)
def test_a_refusal_names_its_reason(name, options, reason):
    with pytest.raises(LayersimError, match=reason):
        setup_of({name: "torch"}, **options)


def test_a_call_cannot_belong_to_two_backends():
    with pytest.raises(LayersimError, match="part of another fused op"):
        setup_of({"conv+gdn_inputs": "torch", "gdn_inputs+gdn": "torch"})
    with pytest.raises(LayersimError, match=r"every conv call is part of conv\+gdn_inputs"):
        setup_of({"conv+gdn_inputs": "torch", "conv": "torch"})


def test_the_fused_calls_of_a_plan_are_those_of_the_fused_plan_in_every_phase():
    options = {"mode": "train", "checkpoint": True}
    plain, fused = (setup_of(backends, **options).plan for backends in ({}, {"linear+swiglu": "torch"}))
    op, calls = fused_calls(plain, "linear+swiglu")
    assert [call for call, _ in calls] == [call for call in fused.calls if call.op == op.name]
    assert {tuple(plain.calls[at].op for at in replaced) for _, replaced in calls} == {("linear", "swiglu")}
    tokens, (hidden, outputs) = 11, (calls[0][0].shape[f"linear.{size}"] for size in ("inputs", "outputs"))
    assert op.flops(calls[0][0].shape) == 2 * tokens * hidden * outputs
    assert op.bytes(calls[0][0].shape) == 2 * (tokens * hidden + hidden * outputs + tokens * outputs // 2)


def test_a_stream_gives_a_users_kernel_only_the_steps_that_have_its_signature():
    def by_step(name):
        request = make_request("tiny", mode="serve", input=8, output=2, concurrency=2, backends={"moe+moe_sum": name})
        return [fused_ops(part) for part in make_serving_setup(request, CPU).parts]

    assert by_step(f"{OWN}:linear_swiglu") == [{"moe+moe_sum"}, set()]
    assert by_step("torch") == [{"moe+moe_sum"}, {"moe+moe_add"}]


def test_a_presets_fused_op_is_used_where_the_step_has_it(tmp_path):
    (preset := tmp_path / "own.yaml").write_text("backends: {conv+gdn_inputs: torch}")
    assert fused_ops(setup_of({}, preset=preset)) == {"conv+gdn_inputs"}
    assert not fused_ops(setup_of({}, preset=preset, mode="decode"))


def test_a_stored_time_replaces_those_of_the_parts(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    options = {"tp": 4, "seqlens": 8192, "gpu": "h200"}
    request, name = make_request("qwen35-122b", **options), f"{OWN}:linear_swiglu"
    op, [(call, _), *_] = fused_calls(plan_of(request), "conv+gdn_inputs")
    series = series_of(op.name, name, request.values, "12345678")
    sample = Sample(series, call.shape, 0.04, (KernelRow("fused", 1, 0.04),), 0, 0, 3)
    store.save(CARDS["h200"], [MeasuredStep("a step", "2026-01-01T00:00:00+00:00", 1.0, 0, None, None, (sample,))])
    rows = {row.op: row for row in layersim.simulate("qwen35-122b", backends={op.name: name}, **options).ops}
    assert not rows.keys() & {"conv", "gdn_inputs"}
    assert (rows[op.name].calls, rows[op.name].ms) == (36, pytest.approx(36 * 0.04, rel=0.1))


def test_verdicts_are_a_list_that_is_false_if_one_failed():
    passed, skipped, failed = (Verdict("conv", status, status) for status in ("passed", "skipped", "failed"))
    assert Verdicts([passed, skipped])
    assert not Verdicts([passed, failed])
    assert Verdicts([passed, failed]) == [passed, failed]


def test_a_variant_whose_arguments_do_not_join_is_refused():
    with pytest.raises(LayersimError, match="the arguments of moe_clamped and moe_sum do not join"):
        layersim.simulate("gpt-oss-120b", dtype="bf16", gpu="h200", backends={"moe+moe_sum": "triton"})
