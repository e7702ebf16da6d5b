"""How long a step is profiled, when a CUDA graph stands in for the host, and what happens if it cannot."""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import pytest

from layersim.measure import sustained
from layersim.measure.job import DIP_S, Job, Pace
from layersim.measure.worker import quiet
from layersim.spec.request import make_request
from layersim.studies.setup import make_setup
from layersim.trace.attribute import IncompleteTrace
from tests.measure.test_timing import step, times

measuring = importlib.import_module("layersim.studies.measured")


def job_of(model, **options):
    setup = make_setup(make_request(model, gpu="h200", **options), None)
    return Job(setup.plan, setup.request.values, setup.card, setup.choice)


@pytest.mark.parametrize(
    ("model", "tokens", "dense"), [("qwen35-0.8b", 8192, False), ("qwen35-4b", 8192, True), ("qwen35-4b", 32768, False)]
)
def test_only_a_step_whose_load_depends_on_the_host_is_dense(model, tokens, dense):
    assert sustained.is_dense(job_of(model, seqlens=tokens)) is dense


def other_kernels(*args):
    raise IncompleteTrace("the graph ran 3 kernels")


def waits_for_the_gpu(stepper):
    raise RuntimeError("a kernel waits for the GPU\nand more")


@pytest.mark.parametrize(
    ("capture", "why", "restarts"),
    [(lambda stepper: None, "the graph ran 3 kernels", []), (waits_for_the_gpu, "waits for the GPU", ["stop"])],
)
def test_a_graph_that_fails_is_tried_once_and_gives_way_to_eager_steps(monkeypatch, capture, why, restarts):
    events = []

    def call(function, job, **options):
        events.append("replay" if job.may_replay else "eager")
        return sustained.profile_steps(SimpleNamespace(on_gpu=True), job, [], 0.01)

    monkeypatch.setattr(sustained, "_host_is_marginal", lambda *args: True)
    monkeypatch.setattr(sustained.graphs, "capture", capture)
    monkeypatch.setattr(sustained, "record_steps", other_kernels)
    monkeypatch.setattr(sustained, "_eager", lambda *args: sustained.Profiled({}, [], [], None))
    monkeypatch.setattr(measuring, "_why_no_graph", {})
    worker = SimpleNamespace(call=call, stop=lambda: events.append("stop"))
    for _ in range(2):
        (warning,) = measuring._measure(job_of("qwen35-4b"), 60, quiet, worker).warnings
        assert warning.endswith(why)
    assert events == ["replay", *restarts, "eager", "eager"]
    assert measuring._measure(job_of("qwen35-4b", seqlens=32768), 60, quiet, worker).warnings == ()


NEAR_THE_LIMIT = {"tp": 2, "dtype": "fp8-row", "seqlens": 32768, "chunk": 8192}


@pytest.mark.parametrize("seqlens", [8192, "8x1024", 32768])
def test_a_prefill_near_the_power_limit_is_profiled_for_twice_a_dip(seqlens):
    job = job_of("qwen35-9b", **NEAR_THE_LIMIT | {"seqlens": seqlens})
    step_s = 1.5 * job.roofline_ms / 1e3
    assert job.profiled_steps(step_s) * step_s > 2 * DIP_S


@pytest.mark.parametrize(("model", "options"), [("qwen35-122b", {"tp": 4}), ("qwen35-4b", {"mode": "train"})])
def test_a_launch_bound_prefill_and_a_training_step_are_profiled_for_a_bounded_number_of_calls(model, options):
    job = job_of(model, **options)
    assert job.profiled_steps(0.001) == job.pace.most_calls // len(job.plan.calls)


def profiled(monkeypatch, job, steps):
    monkeypatch.setattr(sustained, "record_steps", lambda stepper, job, kinds, lead_in: ({}, steps[: len(kinds)]))
    found = sustained.profile_steps(SimpleNamespace(on_gpu=True), job, [], 0.04)
    return set(times(found.usual)), found.warnings


@pytest.mark.parametrize("gaps_ms", [0, 3])
def test_a_dip_does_not_set_a_light_steps_time_even_if_only_its_steps_have_no_gaps(monkeypatch, gaps_ms):
    steps = [step(41)] * 6 + [step(37, gaps_ms)] * 8
    assert profiled(monkeypatch, job_of("qwen35-9b", **NEAR_THE_LIMIT), steps) == ({37}, ())


def test_a_light_step_warns_if_only_the_profiler_made_it_wait(monkeypatch):
    steps = [step(38.5, 4)] * 9 + [step(40)] * 5
    assert profiled(monkeypatch, job_of("qwen35-9b", **NEAR_THE_LIMIT), steps) == ({38.5}, (sustained.UNDERLOADED,))


def test_a_dense_step_is_still_told_by_the_steps_that_did_not_wait_for_the_host(monkeypatch):
    assert profiled(monkeypatch, job_of("qwen35-4b"), [step(37, 9)] * 9 + [step(40)] * 5) == ({40}, ())


def test_a_brief_pace_such_as_calibrations_takes_the_middle_step():
    job = replace(job_of("qwen35-9b", **NEAR_THE_LIMIT), pace=Pace(profile_s=0.03))
    assert times(sustained.usual_eager(job, [step(9), step(7), step(8)])) == [8]
