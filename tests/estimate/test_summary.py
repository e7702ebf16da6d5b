from dataclasses import astuple, replace

import pytest

import layersim
from layersim.backends import find_backend
from layersim.estimate import store
from layersim.estimate.estimator import Estimator
from layersim.estimate.load import Sensitivities, demand_of
from layersim.estimate.summary import Summary
from layersim.spec.request.values import Values
from tests.estimate.made_up import CARD, linear, point, sample

STALE = "run `python scripts/ship_store.py`"


@pytest.mark.parametrize("gpu", ["h100", "h200"])
@pytest.mark.parametrize("mode", ["prefill", "decode", "train"])
def test_the_shipped_summaries_are_up_to_date(gpu, mode):
    whole, summary = store.read(gpu, store.SHIPPED), store.read(gpu, store.SHIPPED, mode=mode).summary
    steps = [each for each in whole.points if each.mode == mode]
    assert [each.measured_at for each in summary.steps] == [each.measured_at for each in steps], STALE
    sensitivities = Sensitivities(whole.card, [each for each in whole.points if each.mode in (mode, "prefill")])
    for brief, step in zip(summary.steps[::5], steps[::5], strict=True):
        expected = step.busy_ms, step.launches, *astuple(demand_of(step, sensitivities))
        assert (brief.busy_ms, brief.launches, *brief.totals.demand) == pytest.approx(expected, rel=1e-4), STALE


@pytest.mark.parametrize("mode", ["prefill", "decode", "train"])
def test_an_estimate_from_a_summary_is_that_from_all_samples(mode, monkeypatch):
    options = {"model": "qwen35-35b", "tp": 2, "seqlens": 3000, "gpu": "h200", "mode": mode}
    brief, everything = layersim.simulate(**options), store.read("h200")
    monkeypatch.setattr(store, "read", lambda *args, **options: everything)
    whole = layersim.simulate(**options)
    assert (brief.launches, brief.memory_gib.peak) == (whole.launches, pytest.approx(whole.memory_gib.peak))
    rows = [{(row.op, row.block, row.phase): row.ms for row in each.ops} for each in (brief, whole)]
    assert rows[0] == pytest.approx(rows[1], rel=2e-3)


def test_a_users_sample_is_weighed_against_all_that_a_summary_merged():
    shipped = [replace(point(sample(linear(128), 1.0)), measured_at=f"202{year}") for year in range(3)]
    summary, own = Summary(Estimator(CARD, shipped).packed()), point(sample(linear(128), 16.0))
    for measured_at in ("2000", "2099"):
        estimator = Estimator(CARD, [*summary.steps, replace(own, measured_at=measured_at)], summary=summary)
        surface = estimator.surface(find_backend("linear", "torch"), Values(), [linear(128)])
        assert surface.predict(linear(128)).ms == pytest.approx(2.0)
        assert surface.samples[0].ms == (16.0 if measured_at == "2099" else 1.0)
