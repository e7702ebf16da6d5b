"""The shipped data against vLLM's own decode steps and serving runs."""

import os

import numpy as np
import pytest

import layersim
from scripts import check_families, check_serving

PUBLISHED_TPOT = "TPOT of published servers on 1 to 8 GPUs"


@pytest.fixture(autouse=True)
def only_shipped_data(monkeypatch):
    monkeypatch.setenv("LAYERSIM_STORE", os.devnull)


def test_decode_steps_are_within_their_limits():
    plain, *_ = checks = list(check_serving.decode_checks())
    assert [check.subject for check in checks if not check.passes] == []
    assert np.quantile(plain.errors, 0.9) <= 0.08


def test_serving_runs_are_within_their_limits():
    assert [c.subject for c in check_serving.serving_checks() if not c.passes and c.subject != PUBLISHED_TPOT] == []


@pytest.mark.xfail(strict=True, reason="the median error is 10.1%; docs/reference/accuracy.md gives the likely causes")
def test_the_published_tpot_is_within_its_limit():
    assert next(check for check in check_serving.serving_checks() if check.subject == PUBLISHED_TPOT).passes


@pytest.mark.parametrize("size", ["0.8b", "2b", "4b", "9b", "27b", "35b", "122b", "397b"])
def test_the_shipped_data_covers_every_qwen35_size(size):
    for tp, dtype, batch in ((1, "bf16", 20), (2, "fp8", 1), (4, "bf16", 512), (8, "bf16", 1), (4, "fp8", 100)):
        options = {"tp": tp, "dtype": dtype, "batch": batch, "seqlens": 3000}
        result = layersim.simulate(f"qwen35-{size}", mode="decode", gpu="h200", **options)
        outside_ms = sum(row.ms for row in result.ops if row.source == "extrapolated" and not row.collective)
        assert outside_ms < 0.05 * result.compute_ms, options


def test_a_lone_request_takes_a_prefill_and_then_decode_steps():
    shared = {"model": "qwen35-9b", "gpu": "h200"}
    served = layersim.simulate(**shared, mode="serve", input=3000, output=2000, concurrency=1, requests=1).serving
    assert served.ttft_ms == pytest.approx(layersim.simulate(**shared, seqlens=3000).step_ms, rel=1e-6)
    assert served.tpot_ms == pytest.approx(layersim.simulate(**shared, mode="decode", seqlens=4000).step_ms, rel=0.01)


def test_further_families_and_layouts_are_within_their_limits():
    families = check_families.families()
    assert families.passes
    assert check_families.ninetieth_percentile(families) <= check_families.NINETIETH_LIMIT
    assert max(check_families.layouts().errors) <= check_families.LAYOUT_LIMIT


def test_the_published_sglang_servers_tpot_is_within_its_limit():
    assert next(check_serving.sglang_checks()).passes
