from types import SimpleNamespace

import pytest

from layersim.backends import find_backend
from layersim.measure.step.job import Job
from layersim.measure.workers.worker import quiet
from layersim.spec.request.options import make_request
from layersim.step import measured
from layersim.step.mistuning import why_mistuned
from layersim.step.setup import make_setup


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    def install(version):
        monkeypatch.setitem(vars(find_backend("gdn", "vllm").library), "installed", ("vllm", version))

    install("0.26.0")
    return install


def run(slower, gdn="vllm", **options):
    """A job, and a measurement of it in which the scan takes `slower` times its estimate."""
    setup = make_setup(make_request("qwen35-0.8b", gpu="h200", backends={"gdn": gdn}, **options), None)
    plan, values = setup.plan, setup.request.values
    step = setup.estimate()
    calls = [
        SimpleNamespace(position=at, ms=each.ms * (slower if call.op == "gdn" else 1))
        for at, (call, each) in enumerate(zip(plan.calls, step.calls, strict=True))
    ]
    found = SimpleNamespace(calls=calls, load=SimpleNamespace(clock_mhz=1980), warnings=(), shared_gpu=False)
    return setup, Job(plan, values, setup.card, setup.choice), found


def test_a_run_with_bad_tiles_warns_and_keeps_nothing(monkeypatch, tmp_path):
    setup, _, found = run(2)
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    monkeypatch.setattr(measured.SHARED, "call", lambda *args, **options: found)
    _, (warning,) = measured.run_job(setup, quiet)
    assert "gdn backend vllm took 2.0 times" in warning and "not kept" in warning
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("seqlens", ["8192", "65536", "9000+2500+700+33"])
def test_a_usual_time_passes(seqlens):
    assert why_mistuned(*run(1.15, seqlens=seqlens)[1:]) is None


def test_other_backends_versions_and_unseen_shapes_are_not_judged(installed):
    assert why_mistuned(*run(3, gdn="fla")[1:]) is None
    assert why_mistuned(*run(3, seqlens=16)[1:]) is None
    installed("0.27.0")
    assert why_mistuned(*run(3)[1:]) is None


def test_a_throttled_clock_is_allowed_for():
    _, job, found = run(1.5)
    assert why_mistuned(job, found)
    found.load.clock_mhz = 1400
    assert why_mistuned(job, found) is None
