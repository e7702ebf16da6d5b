"""How a step is paced and how long it is profiled, and when a CUDA graph stands in for a slow host."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from layersim.measure.step import sustained
from layersim.measure.step.job import LONG_RUN_S, Job
from layersim.measure.step.recording import RecordedStep
from layersim.measure.step.timing import stepper_for
from layersim.measure.workers.worker import quiet
from layersim.spec.cards import CPU
from layersim.spec.request.options import make_request
from layersim.step import measured
from layersim.step.setup import make_setup
from layersim.trace.attribute import Event, IncompleteTrace


def job_of(model, card=None, **options):
    setup = make_setup(make_request(model, **options, **({} if card else {"gpu": "h200"})), card)
    return Job(setup.plan, setup.request.values, setup.card, setup.choice, engine=setup.engine)


def step(job, ms, gaps_ms=0.0):
    """With one kernel for each call."""
    calls = len(job.plan.calls)
    return RecordedStep({(at, None): (Event("kernel", ms / calls),) for at in range(calls)}, (), ms + gaps_ms, {})


def profiled(monkeypatch, job, times_ms, gaps_ms=0.0):
    """On a GPU whose steps take these times, one after another."""

    def record_steps(stepper, job, kinds, lead_in):
        return {}, [step(job, times_ms[at % len(times_ms)], gaps_ms) for at in range(len(kinds))]

    monkeypatch.setattr(sustained, "record_steps", record_steps)
    return sustained.profile_steps(SimpleNamespace(on_gpu=True), job, [], times_ms[0] / 1e3)


def test_a_step_at_the_power_limit_counts_the_dips_of_a_long_run(monkeypatch):
    found = profiled(monkeypatch, job_of("qwen35-4b", seqlens=32768), [50, 50, 50, 60])
    assert len(found.steps) * 0.05 >= LONG_RUN_S
    assert sum(each.ms for each in found.steps) / len(found.steps) == pytest.approx(52.5)
    assert (found.long_run, found.warnings) == (True, ())


def test_a_step_that_waits_for_the_engines_host_is_paced_and_takes_the_middle_steps(monkeypatch):
    found = profiled(monkeypatch, job_of("qwen35-122b", tp=4, seqlens=1024), [1, 1, 1, 3])
    assert found.period_s == pytest.approx(0.002)
    assert [each.ms for each in found.steps] == pytest.approx([1] * len(found.steps))
    assert not found.long_run


def test_the_pause_between_steps_follows_host_us(monkeypatch):
    jobs = (job_of("qwen35-122b", tp=4, host_us=host_us) for host_us in (0, 100, 120))
    graphed, slow, slower = (profiled(monkeypatch, job, [6]).period_s for job in jobs)
    assert graphed == pytest.approx(0.006)
    assert slower / slow == pytest.approx(120 / 100)


def test_a_machine_that_is_slower_than_the_engines_host_warns(monkeypatch):
    found = profiled(monkeypatch, job_of("qwen35-4b", host_us=0), [12], gaps_ms=4)
    assert found.warnings == (sustained.UNDERLOADED,)


def test_steps_start_a_period_apart():
    stepper = stepper_for(job_of("tiny", CPU, device="cpu", seqlens=8))
    stepper.period_s, starts = 0.05, []
    stepper.loop(0.3, lambda: starts.append(time.perf_counter()))
    assert 2 <= len(starts) <= 8


def other_kernels(*args):
    raise IncompleteTrace("the graph ran 3 kernels")


def waits_for_the_gpu(stepper):
    raise RuntimeError("a kernel waits for the GPU\nand more")


@pytest.mark.parametrize(
    ("capture", "why", "restarts"),
    [(lambda stepper: None, "the graph ran 3 kernels", []), (waits_for_the_gpu, "waits for the GPU", ["stop"])],
)
def test_a_graph_that_fails_is_tried_once_and_gives_way_to_eager_steps(monkeypatch, capture, why, restarts):
    events, job = [], job_of("qwen35-4b")

    def call(function, job, **options):
        events.append("replay" if job.may_replay else "eager")
        return sustained.profile_steps(SimpleNamespace(on_gpu=True, bring_under_load=print), job, [], 0.01)

    monkeypatch.setattr(sustained, "_busy_and_period_s", lambda *args: (0.01, 0))
    monkeypatch.setattr(sustained, "_host_is_marginal", lambda *args: True)
    monkeypatch.setattr(sustained, "_capture", capture)
    monkeypatch.setattr(sustained, "record_steps", other_kernels)
    monkeypatch.setattr(sustained, "_eager", lambda *args: sustained.Profiled({}, [step(job, 10, 5)], [], 0.01))
    monkeypatch.setattr(measured, "_why_no_graph", {})
    worker = SimpleNamespace(call=call, stop=lambda: events.append("stop"))
    for _ in range(2):
        (warning,) = measured._measure(job, 60, quiet, worker).warnings
        assert warning.endswith(why)
    assert events == ["replay", *restarts, "eager", "eager"]


def test_calibration_times_steps_briefly_and_without_pauses(monkeypatch):
    found = profiled(monkeypatch, replace(job_of("qwen35-4b"), engine=None), [100, 70, 80])
    assert [each.ms for each in found.steps] == pytest.approx([80])
