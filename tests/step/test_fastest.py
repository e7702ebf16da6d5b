from dataclasses import replace

import pytest

import layersim
from layersim.backends import backends_for, find_backend
from layersim.backends.selection import checked_names
from layersim.estimate import store
from layersim.estimate.records import MeasuredStep, Sample
from layersim.measure.workers.worker import quiet
from layersim.spec.cards import CARDS, CPU
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import make_request
from layersim.spec.request.values import Values
from layersim.spec.results.comparison import BackendTime
from layersim.spec.results.step import KernelRow
from layersim.step import backend_times, fastest
from layersim.step.setup import make_setup, plan_for, preset_for
from layersim.step.store_points import series_of

MODEL, STEP = "qwen35-122b", {"tp": 4, "gpu": "h200"}
FUSED = "conv+gdn_inputs"


def rows(result):
    return {(row.op, row.backend) for row in result.ops}


@pytest.fixture
def store_fused(tmp_path, monkeypatch):
    """Gives our fused conv a time for each call, in a store of the test's own."""
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path / "store"))

    def save(ms):
        plan = make_setup(make_request(MODEL, tp=4, backends={FUSED: "torch"}, device="cpu"), CPU).plan
        shape = next(call.shape for call in plan.calls if call.op == FUSED)
        sample = Sample(series_of(FUSED, "triton", Values()), shape, ms, (KernelRow("fused", 1, ms),), 0, 0, 0)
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
    estimates = {"gdn": {"flashinfer": 6.0, "flash_qla": 6.3, "fla": 10}, "moe": {"triton": 30, "vllm": 46}}
    times = {(op, n): BackendTime(n, ms, "interpolated") for op, own in estimates.items() for n, ms in own.items()}
    backends = [find_backend(*key) for key in (*times, ("gdn", "sglang"), ("moe", "torch"))]
    assert [each.name for each in backend_times.close_calls(backends, times)] == ["flashinfer", "flash_qla", "sglang"]
    times["moe", "vllm"] = BackendTime("vllm", 40, "extrapolated")
    assert find_backend("moe", "vllm") in backend_times.close_calls(backends, times)


def test_a_gpu_times_only_the_close_calls_in_a_step_of_the_favourites(monkeypatch):
    timed = {}

    def measured(setup, backends, progress):
        timed.update(choice=setup.choice, backends=backends)
        return {(b.op, b.name): BackendTime(b.name, 1 + (b.name != "flash_qla"), "measured") for b in backends}, []

    monkeypatch.setattr(backend_times, "measured", measured)
    monkeypatch.setattr(fastest, "not_installed", lambda backend: None)
    monkeypatch.setattr(fastest, "fused_backends", list)
    on_gpu = replace(make_setup(make_request(MODEL, preset="fastest", **STEP), None), estimator=None)
    chosen = {entry.op: entry.fastest for entry in fastest.rank_backends(on_gpu, quiet)[0]}
    assert timed["choice"]["moe", "moe"] == chosen["moe"] == "triton"
    assert chosen["gdn"] == "flash_qla"
    assert (
        {b.name for b in timed["backends"] if b.op == "gdn"} == {"flashinfer", "flash_qla"} < set(backends_for("gdn"))
    )
