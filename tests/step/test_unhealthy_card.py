"""The times of a card that has overheated, or that others use too, look like any others."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from layersim.estimate import store
from layersim.estimate.estimator import Estimator
from layersim.measure.op import timing
from layersim.measure.workers.worker import quiet
from layersim.spec.calls import Shape
from layersim.spec.cards import CARDS
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.request.values import Values
from layersim.spec.results.step import Load
from layersim.step import measured
from layersim.step.setup import make_setup
from layersim.studies import calibrate

H200 = CARDS["h200"]
SLOWED = SimpleNamespace(load=Load(345.5, 220), warnings=(), shared_gpu=False)


def test_no_shipped_point_counts_as_slowed():
    for key, card in CARDS.items():
        assert not any(card.why_unhealthy(point.clock_mhz) for point in store.read(key).points)


def test_a_run_warns_and_keeps_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    monkeypatch.setattr(measured.SHARED, "call", lambda *args, **options: SLOWED)
    _, (warning,) = measured.run_job(make_setup(make_request("tiny", preset="torch"), H200), quiet)
    assert "346 MHz" in warning and "not kept" in warning
    assert list(tmp_path.iterdir()) == []


def test_a_run_beside_another_process_warns_and_keeps_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    found = SimpleNamespace(load=Load(1980, 500), warnings=(), shared_gpu=True)
    monkeypatch.setattr(measured.SHARED, "call", lambda *args, **options: found)
    _, (warning,) = measured.run_job(make_setup(make_request("tiny", preset="torch"), H200), quiet)
    assert "something else is running" in warning and "not kept" in warning
    assert list(tmp_path.iterdir()) == []


def test_calibration_leaves_out_a_slow_point_and_stops_after_three_in_a_row(monkeypatch, tmp_path):
    saved, healthy = [], SimpleNamespace(load=Load(1500, 700), failures=())
    monkeypatch.setattr(calibrate, "subject_of", lambda job: "a step")
    monkeypatch.setattr(calibrate, "point_of", lambda job, found, digests: found)
    monkeypatch.setattr(calibrate, "save", lambda card, points, folder: saved.extend(points))

    def timed(*outcomes):
        task = SimpleNamespace(args=(SimpleNamespace(card=H200),))
        pool = SimpleNamespace(run=lambda *args: [(task, each) for each in outcomes])
        return calibrate._time([], pool, tmp_path, float("inf"), quiet)

    measured, failures = timed(SLOWED, SLOWED, healthy, SLOWED)
    assert measured == saved == [healthy]
    assert len(failures) == 3 and all("a step: the card ran at 346 MHz" in failure for failure in failures)
    with pytest.raises(LayersimError, match="do not stand for an H200"):
        timed(SLOWED, SLOWED, SLOWED, healthy)
    assert saved == [healthy]


def test_an_estimate_passes_over_such_points():
    setup, points = make_setup(make_request("qwen35-4b", gpu="h200"), None), store.read("h200").points
    slowed = [replace(p, clock_mhz=345, samples=tuple(replace(s, ms=4 * s.ms) for s in p.samples)) for p in points]
    step = setup.plan.calls, setup.choice, setup.request.values, setup.plan.repeats
    assert Estimator(H200, [*points, *slowed]).step(*step) == Estimator(H200, points).step(*step)


def test_a_benchmark_gets_no_time(monkeypatch):
    case = timing.OpCase("swiglu", "torch", Shape.of(8, width=64), Values(), "forward", False, H200)
    monkeypatch.setattr(timing, "timed_inputs", lambda *args: ())
    monkeypatch.setattr(timing, "_time", lambda *args: timing.OpTiming(1, 1, 1, 1, (), 0, 345.5))
    with pytest.raises(LayersimError, match="346 MHz"):
        timing.time_case(case)
