from dataclasses import replace

import pytest

import layersim
from layersim.backends import backends_for, find_backend
from layersim.backends.base import Backend
from layersim.backends.selection import checked_names
from layersim.estimate import store
from layersim.estimate.records import MeasuredStep, Sample
from layersim.measure.step.job import Measurement, Timing
from layersim.measure.workers.worker import quiet
from layersim.ops import OPS
from layersim.spec.calls import Footprint
from layersim.spec.cards import CARDS, CPU
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.request.values import Values
from layersim.spec.results.comparison import BackendTime
from layersim.spec.results.step import KernelRow, Load
from layersim.step import backend_times, fastest, fused_kernels, measured
from layersim.step.setup import make_setup, plan_for, preset_for
from layersim.step.store_points import series_of

MODEL, STEP = "qwen35-122b", {"tp": 4, "gpu": "h200"}
FUSED = "conv+gdn_inputs"


def rows(result):
    return {(row.op, row.backend) for row in result.ops}


@pytest.fixture
def store_fused(tmp_path, monkeypatch):
    """Gives one of our fused kernels a time for each call, in a store of the test's own."""
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path / "store"))

    def save(ms, op=FUSED, model=MODEL, **step):
        plan = make_setup(make_request(model, tp=4, backends={op: "torch"}, device="cpu", **step), CPU).plan
        call = next(call for call in plan.calls if call.op == op)
        series = series_of(op, "triton", Values(), phase=call.phase)
        sample = Sample(series, call.shape, ms, (KernelRow("fused", 1, ms),), 0, 0, 0)
        store.save(CARDS["h200"], [MeasuredStep("a step", "2099-01-01T00:00:00+00:00", 1.0, 0, None, None, (sample,))])

    return save


def test_a_fused_kernel_that_wins_is_used_and_saved(store_fused, tmp_path):
    store_fused(0.025)
    tuning = layersim.tune(MODEL, save=tmp_path / "tuned.yaml", **STEP)
    [entry] = [entry for entry in tuning.ranking if entry.op == FUSED]
    parts_ms = sum(e.times[0].ms for e in tuning.ranking if e.op in ("conv", "gdn_inputs"))
    assert (entry.current, entry.fastest) == ("apart", "triton")
    assert [time.ms for time in entry.times] == pytest.approx([36 * 0.025, parts_ms], rel=0.1)
    chosen, saved = (layersim.simulate(MODEL, preset=preset, **STEP) for preset in ("fastest", tuning.path))
    assert (FUSED, "triton") in rows(chosen) == rows(saved)
    assert chosen.compute_ms == saved.compute_ms


def test_a_fused_kernel_that_loses_leaves_its_parts(store_fused):
    store_fused(0.2)
    assert FUSED not in dict(rows(layersim.simulate(MODEL, preset="fastest", **STEP)))


def test_an_op_that_the_user_names_is_not_fused(store_fused):
    store_fused(0.025)
    for named in ({"what_if": {"conv": "2x"}}, {"backends": {"gdn_inputs": "vllm"}}):
        result = layersim.simulate(MODEL, preset="fastest", **STEP, **named)
        assert {"conv", "gdn_inputs"} <= set(dict(rows(result)))
        assert any(text.startswith("not tried") and FUSED in text for text in result.warnings)
    _, assumed = layersim.compare(MODEL, preset="fastest", what_if={"conv": "2x"}, **STEP).variants
    assert assumed.op_speedup == pytest.approx(2)


def test_a_presets_kernel_is_left_out_where_it_declines_the_shapes(tmp_path):
    (preset := tmp_path / "preset.yaml").write_text("backends: {linear+swiglu: triton, linear: torch}")

    def fusions(**options):
        request, card = make_request("qwen35-9b", preset=preset, **options), CARDS["h200"]
        return plan_for(request, card, preset_for(request, card), {}).precision.fusions

    assert fusions(mode="decode") == ("linear+swiglu",)
    assert fusions() == fusions(mode="decode", dtype="fp8") == ()


def test_a_librarys_kernel_is_found_by_the_families_of_its_ops():
    request, card = make_request(MODEL, dtype="fp8", mode="decode"), CARDS["h200"]
    plan = plan_for(request, card, preset_for(request, card), checked_names({"conv+gdn+gated_norm": "triton"}))
    assert plan.precision.fusions == ("conv_decode+gdn_decode+gated_norm",)
    with pytest.raises(LayersimError, match=r"that kernel is for moe\+moe_sum and moe_fp8\+moe_sum, and this step has"):
        plan_for(request, card, preset_for(request, card), checked_names({"moe+moe_sum": "triton"}))


def test_only_backends_that_could_win_are_worth_timing():
    estimates = {"gdn": {"flashinfer": 6.0, "flash_qla": 6.1, "fla": 10}, "moe": {"triton": 30, "vllm": 46}}
    times = {(op, n): BackendTime(n, ms, "interpolated") for op, own in estimates.items() for n, ms in own.items()}
    backends = [find_backend(*key) for key in (*times, ("gdn", "sglang"), ("moe", "torch"))]
    assert [each.name for each in backend_times.close_calls(backends, times)] == ["flashinfer", "flash_qla", "sglang"]
    times["moe", "vllm"] = BackendTime("vllm", 40, "extrapolated")
    assert find_backend("moe", "vllm") in backend_times.close_calls(backends, times)


def test_a_backend_that_compiles_slowly_must_be_able_to_gain_more():
    estimates = {"attention": {"flash_attn": 1.0, "flashinfer": 1.02, "vllm": 1.02}, "moe": {"triton": 19}}
    times = {(op, n): BackendTime(n, ms, "interpolated") for op, own in estimates.items() for n, ms in own.items()}
    close = backend_times.close_calls([find_backend(*key) for key in times], times)
    assert [each.name for each in close] == ["flash_attn", "vllm"]


def test_a_gpu_times_only_the_close_calls_in_a_step_of_the_favourites(monkeypatch):
    timed = {}

    def measure(setup, backends, progress):
        timed.update(choice=setup.choice, backends=backends)
        return {(b.op, b.name): BackendTime(b.name, 1 + (b.name != "flash_qla"), "measured") for b in backends}, []

    monkeypatch.setattr(backend_times, "measured", measure)
    monkeypatch.setattr(fastest, "not_installed", lambda backend: None)
    monkeypatch.setattr(fused_kernels, "fused_backends", list)
    on_gpu = replace(make_setup(make_request(MODEL, preset="fastest", **STEP), None), estimator=None)
    chosen = {entry.op: entry.fastest for entry in fastest.rank_backends(on_gpu, quiet)[0]}
    assert timed["choice"]["moe", "moe"] == chosen["moe"] == "triton"
    assert chosen["gdn"] == "flash_qla"
    assert (
        {b.name for b in timed["backends"] if b.op == "gdn"} == {"flashinfer", "flash_qla"} < set(backends_for("gdn"))
    )


def test_serving_uses_a_kernel_only_in_the_steps_that_have_times_for_it(store_fused):
    store_fused(0.2, "moe+moe_sum", "qwen3-30b")
    tuning = layersim.tune("qwen3-30b", mode="serve", concurrency=1, output=4, **STEP)
    result = tuning.comparison.variants[1].result
    assert {"moe+moe_sum", "moe"} <= set(dict(rows(result)))
    assert "left out of a decode step, with no measurements: moe+moe_sum" in result.warnings


@pytest.fixture
def gpu_jobs(store_fused, monkeypatch):
    """An H200 on which our kernels take their rooflines' time and the others thrice that. It lists its jobs.

    Each step is 5% slower than the one before, which is more than a fused conv saves.
    """
    jobs = []

    def measure(job, *unused):
        def timing(at, name):
            call = job.plan.calls[at]
            ms = OPS[call.op].roofline_ms(call.shape, job.card) * (1 if name == "triton" else 3) * 1.05 ** len(jobs)
            return Timing(at, name, job.values, (KernelRow(name, 1, ms + 1e-3),), Footprint(), 1980)

        jobs.append(job)
        calls = [timing(at, job.choice[call.block, call.op]) for at, call in enumerate(job.plan.calls)]
        others = [timing(at, n) for extra in job.extra_steps for at, names in extra.alternatives.items() for n in names]
        return Measurement(tuple(calls), (), Load(1980), sum(each.ms for each in calls), alternatives=tuple(others))

    monkeypatch.setattr(measured, "_measure", measure)
    monkeypatch.setattr(backend_times, "_compile", lambda *args: {})
    for module in (measured, backend_times):
        monkeypatch.setattr(module, "require_correct", lambda *args: {})
    monkeypatch.setattr(Backend, "why_not_installed", lambda backend: None)
    return jobs


def test_a_gpu_times_the_fused_kernels_that_the_store_cannot_judge(gpu_jobs, tmp_path):
    def chosen():
        gpu_jobs.clear()
        request = make_request("qwen35-9b", seqlens=300_000, preset="fastest", trace=tmp_path / "trace")
        return fastest.chosen_setup(request, CARDS["h200"], quiet)

    setup = chosen()
    assert setup.choice["gdn", FUSED] == "triton"
    assert ("gdn", FUSED) in gpu_jobs[-1].choice
    assert setup.request.trace
    assert not any(job.trace for job in gpu_jobs)
    assert chosen().choice["gdn", FUSED] == "triton"
    assert all(job.extra_steps for job in gpu_jobs)


def test_a_streams_decode_steps_get_a_kernel_that_declines_its_prompts():
    result = layersim.simulate(MODEL, preset="fastest", mode="serve", concurrency=1, output=4, **STEP)
    assert {(row.phase, row.op, row.backend) for row in result.ops if row.op in ("moe", "moe+moe_sum")} == {
        ("prefill", "moe+moe_sum", "triton"),
        ("decode", "moe", "triton_decode"),
    }
