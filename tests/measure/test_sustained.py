"""When a CUDA graph stands in for the host, and what happens if it cannot."""

import importlib
from types import SimpleNamespace

import pytest

from layersim.measure import sustained
from layersim.measure.faults import NotCapturable
from layersim.measure.job import Job
from layersim.measure.worker import quiet
from layersim.spec.request import make_request
from layersim.studies.setup import make_setup
from layersim.trace.attribute import IncompleteTrace

measuring = importlib.import_module("layersim.studies.measured")


def job_of(model, may_replay=True, **options):
    setup = make_setup(make_request(model, gpu="h200", **options), None)
    return Job(setup.plan, setup.request.values, setup.card, setup.choice, may_replay=may_replay)


@pytest.mark.parametrize(
    ("model", "tokens", "dense"), [("qwen35-0.8b", 8192, False), ("qwen35-4b", 8192, True), ("qwen35-4b", 32768, False)]
)
def test_only_a_step_whose_load_depends_on_the_host_is_dense(model, tokens, dense):
    assert sustained.is_dense(job_of(model, seqlens=tokens)) is dense


def test_a_graph_with_other_kernels_gives_way_to_eager_steps(monkeypatch):
    def other_kernels(*args):
        raise IncompleteTrace("the graph ran 3 kernels")

    monkeypatch.setattr(sustained, "_host_is_marginal", lambda *args: True)
    monkeypatch.setattr(sustained.graphs, "capture", lambda stepper: None)
    monkeypatch.setattr(sustained, "record_steps", other_kernels)
    monkeypatch.setattr(sustained, "_eager", lambda *args: sustained.Profiled({}, [], [], None))
    monkeypatch.setattr(sustained, "_unmatched", {})
    for _ in range(2):
        (warning,) = sustained.profile_steps(SimpleNamespace(on_gpu=True), job_of("qwen35-4b"), [], 0.01).warnings
        assert "the graph ran 3 kernels" in warning
        monkeypatch.setattr(sustained, "record_steps", None)


def test_a_failed_capture_costs_one_new_worker_and_no_result(monkeypatch):
    events = []

    def call(function, job, **options):
        events.append("replay" if job.may_replay else "eager")
        if job.may_replay:
            raise NotCapturable("a kernel waits for the GPU")
        return "measured"

    worker = SimpleNamespace(call=call, stop=lambda: events.append("stop"))
    monkeypatch.setattr(measuring, "_NOT_CAPTURABLE", set())
    job = job_of("qwen35-4b", may_replay=False)
    assert [measuring._measure(job, 60, quiet, worker) for _ in range(2)] == ["measured"] * 2
    assert events == ["replay", "stop", "eager", "eager"]
