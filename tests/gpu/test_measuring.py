"""Run with `make test-gpu`. The first run fills the compile caches."""

import json
import time

import pytest

import layersim
from layersim.measure.step.job import LONG_RUN_S

pytestmark = pytest.mark.gpu
MAIN = {"model": "qwen35-122b", "tp": 4, "preset": "vllm"}
GDN_KERNELS = {
    "flashinfer": "CPDeltaRulePrefillSm90",
    "fla": "chunk_gated_delta_rule_fwd_kernel_inter_solve",
    "flash_qla": "tilelang_fused_chunk_gdr_fwd",
    "vllm": "chunk_scaled_dot_kkt_fwd_kernel",
}


def row(result, op):
    return next(row for row in result.ops if row.op == op)


@pytest.mark.parametrize("backend", GDN_KERNELS)
def test_each_gdn_backend_runs_its_own_kernels_and_no_others(backend):
    result = layersim.simulate(**MAIN, backends={"gdn": backend})
    names = " ".join(kernel.name for kernel in row(result, "gdn").kernels)
    print(backend, f"{result.compute_ms:.2f} ms, gdn {row(result, 'gdn').ms:.2f} ms")
    assert [name for name, kernel in GDN_KERNELS.items() if kernel in names] == [backend]
    assert result.source == "measured"
    assert row(result, "unattributed").ms < 0.01 * result.compute_ms


def test_397b_is_measured_in_under_24_gib():
    result = layersim.simulate("qwen35-397b", tp=8, seqlens=32768)
    print(f"{result.allocated_gib:.1f} GiB held, {result.memory_gib}")
    assert result.allocated_gib < 24
    assert result.memory_gib.weights > 90


@pytest.mark.parametrize(
    ("model", "tp", "tokens"), [("qwen35-122b", 4, 8192), ("qwen35-4b", 1, 8192), ("qwen35-4b", 1, 32768)]
)
def test_five_repeats_agree_and_each_takes_under_two_seconds_beyond_its_long_run(model, tp, tokens):
    layersim.simulate(model, tp=tp, seqlens=tokens)
    times_ms, seconds = [], []
    for _ in range(5):
        start = time.perf_counter()
        times_ms.append(layersim.simulate(model, tp=tp, seqlens=tokens).compute_ms)
        seconds.append(time.perf_counter() - start)
    print(model, [f"{ms:.2f} ms" for ms in times_ms], f"at most {max(seconds):.2f} s each")
    assert max(times_ms) / min(times_ms) < 1.03
    assert max(seconds) < LONG_RUN_S + 2


@pytest.mark.parametrize(("model", "tp", "limit"), [("qwen35-4b", 1, 0.03), ("qwen35-35b", 4, 0.05)])
def test_the_scaled_period_agrees_with_all_layers(model, tp, limit):
    period, whole = (layersim.simulate(model, tp=tp, layers=layers) for layers in ("period", "all"))
    print(model, f"{period.compute_ms:.2f} against {whole.compute_ms:.2f} ms", period.load, whole.load)
    assert period.compute_ms == pytest.approx(whole.compute_ms, rel=limit)
    assert period.memory_gib.peak == pytest.approx(whole.memory_gib.peak, rel=0.02)


def test_a_warm_run_takes_under_30_seconds_from_the_shell(shell, tmp_path):
    layersim.simulate(**MAIN)
    start = time.perf_counter()
    done = shell("run", "qwen35-122b", "--tp", 4, "--json", "--trace", tmp_path)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s")
    assert json.loads(done.stdout)["source"] == "measured"
    assert seconds < 30
    assert len(list(tmp_path.glob("*.pt.trace.json.gz"))) == 1


@pytest.mark.parametrize("backend", GDN_KERNELS)
def test_a_step_that_a_slow_host_would_cool_is_timed_at_full_load(backend, tmp_path):
    """The kernel's pause makes any host slow."""
    backends = {"gdn": backend, "swiglu": "tests.kernels_under_test:slow_to_launch"}
    result = layersim.simulate("qwen35-122b", tp=4, seqlens=20_000, backends=backends, trace=tmp_path)
    print(backend, f"{result.compute_ms:.2f} ms", result.load, result.warnings)
    assert any("CUDA graph" in note for note in result.notes)
    assert row(result, "unattributed").ms == 0
    (trace,) = tmp_path.iterdir()
    assert {"moe", "gdn"} <= {each.op for each in layersim.analyze(trace).ops}


def test_a_kernel_that_no_graph_can_hold_is_still_timed():
    result = layersim.simulate("qwen35-4b", backends={"swiglu": "tests.kernels_under_test:waits_for_the_gpu"})
    assert result.compute_ms > 0
    assert not any("CUDA graph" in note for note in result.notes)
