"""When a CUDA graph stands in for the host, and what happens if it cannot."""

import importlib
from types import SimpleNamespace

import pytest

from layersim.measure import sustained
from layersim.measure.job import Job
from layersim.measure.worker import quiet
from layersim.spec.request import make_request
from layersim.studies.setup import make_setup
from layersim.trace.attribute import IncompleteTrace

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
