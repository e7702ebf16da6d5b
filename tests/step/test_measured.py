from collections import Counter
from functools import partial

import pytest

import layersim
from layersim.measure.step.job import Job, Pace
from tests.kernels_under_test import SLOW_MS

KERNELS = "tests.kernels_under_test:"


@pytest.fixture(autouse=True)
def one_profiled_step(monkeypatch):
    monkeypatch.setattr("layersim.step.measured.Job", partial(Job, pace=Pace(profile_s=0)))


def run(model="tiny", **options):
    return layersim.simulate(model, **{"seqlens": 16, "device": "cpu"} | options)


def calls(result):
    return Counter({(row.block, row.op): row.calls for row in result.ops})


def test_one_period_is_scaled_to_the_calls_that_all_layers_make():
    period, whole = run(), run(layers="all")
    assert (period.layers_built, whole.layers_built, period.layers) == (4, 8, 8)
    assert calls(period) == calls(whole)
    sites = ("gdn", "gdn"), ("attention", "attention"), ("moe", "moe"), ("head", "linear")
    assert [calls(period)[site] for site in sites] == [6, 2, 8, 1]
    assert period.memory_gib.weights == whole.memory_gib.weights


def test_each_chunk_is_a_pass_over_the_layers():
    assert calls(run(seqlens="10+6", chunk=8))["gdn", "gdn"] == 2 * 6


def test_a_slow_kernels_time_shows_in_its_own_row():
    def swiglu(kernel):
        return next(row for row in run(backends={"swiglu": KERNELS + kernel}).ops if row.op == "swiglu")

    right, slow = swiglu("right_swiglu"), swiglu("slow_swiglu")
    assert (slow.backend, slow.source) == (KERNELS + "slow_swiglu", "measured")
    assert slow.ms >= slow.calls * SLOW_MS > 5 * right.ms > 0


def test_a_wrong_kernel_gets_no_time():
    with pytest.raises(layersim.LayersimError, match=r"ignores_initial_state does not match the reference: result"):
        run(backends={"gdn": KERNELS + "ignores_initial_state"})


def test_a_cpu_has_no_links_and_says_so():
    result = run(tp=2)
    assert result.comm_ms == 0
    assert any("communication is left out" in warning for warning in result.warnings)


def test_a_run_that_cannot_fit_is_refused_before_it_starts(monkeypatch):
    monkeypatch.setattr("layersim.measure.workers.worker.Worker.call", lambda *_, **__: pytest.fail("it started"))
    with pytest.raises(layersim.LayersimError, match=r"out of memory: the 60 layers .* GiB.*--tp"):
        run("qwen35-397b", layers="all", seqlens="32x262144")
