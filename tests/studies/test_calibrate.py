"""Planning for real cards, and the whole loop with the CPU standing in for one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import layersim
from layersim.cli import app
from layersim.estimate import store
from layersim.spec.cards import CARDS, CPU
from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.values import Values
from layersim.spec.scenarios.calibration_grid import Grid, load_grid
from layersim.step.store_points import series_of
from layersim.studies import calibrate
from layersim.studies.calibrate.points import fit_budget, plan_points
from layersim.studies.calibrate.scope import scope

GRID = Grid(models=("unused",), workloads=({"seqlens": 8192, "others": "all", "values": True}, {"seqlens": "8x1024"}))


def planned(*splits, known=(), room_gib=120):
    ranks = [shard(load_model(model), Parallelism(tp)) for model, tp in splits]
    return plan_points(GRID, ranks, CARDS["h200"], set(known), room_gib * 2**30, lambda backend: None)


def test_an_op_shape_that_models_share_is_measured_once():
    points, _ = planned(("qwen35-4b", 1), ("qwen35-9b", 1))
    assert [len(point.job.plan.seqlens) for point in points] == [1, 1, 8]
    assert {series.op for series, _ in points[1].new} == {"embedding", "norm", "linear", "swiglu", "last_tokens"}
    gdn = {(series.backend, series.values) for series, _ in points[0].new if series.op == "gdn"}
    others = {(name, "init") for name in ("fla", "flashinfer", "sglang", "vllm")}
    assert gdn == others | {("flash_qla", gates) for gates in ("init", "decaying", "mixed", "none")}


@pytest.mark.parametrize("change", [{"version": "older"}, {"code": "edited"}])
def test_only_what_has_changed_is_measured_again(change):
    everything = {key for point in planned(("qwen35-2b", 1))[0] for key in point.new}
    assert planned(("qwen35-2b", 1), known=everything)[0] == []
    stale = {(replace(s, **change) if (s.op, s.backend) == ("norm", "liger") else s, shape) for s, shape in everything}
    (point,), _ = planned(("qwen35-2b", 1), known=stale)
    assert {(series.op, series.backend) for series, _ in point.new} == {("norm", "liger")}
    assert {name for extra in point.job.extra_steps for names in extra.alternatives.values() for name in names} == {
        "liger"
    }


def test_a_budget_keeps_the_first_points_and_what_does_not_fit_is_reported():
    points, warnings = planned(("qwen35-2b", 1), ("qwen35-27b", 1), ("qwen35-397b", 1), room_gib=20)
    assert "qwen35-397b at TP 1 does not fit" in warnings[0]
    count, compile_s, timing_s = fit_budget(points, None, 16)
    assert count == len(points)
    fewer, *seconds = fit_budget(points, 0.8 * (compile_s + timing_s), 16)
    assert 0 < fewer < count
    assert sum(seconds) <= 0.8 * (compile_s + timing_s)


def test_a_workload_may_have_models_of_its_own_until_the_user_names_some():
    grid = Grid(models=("qwen35-2b",), workloads=({"seqlens": 512}, {"seqlens": 128, "models": ["Qwen35-9B+kda"]}))

    def points(*models):
        found, _ = plan_points(*scope(grid, models), CARDS["h200"], set(), 120 * 2**30, lambda backend: None)
        return [(point.job.plan.rank.config.name, *point.job.plan.seqlens) for point in found]

    assert points() == [("qwen35-2b", 512), ("qwen35-9b+kda", 128)]
    assert points("qwen35-4b+dplr") == [("qwen35-4b+dplr", 512), ("qwen35-4b+dplr", 128)]


def test_a_kernel_is_tuned_alone_at_the_sizes_for_which_its_candidates_were_compiled():
    points, _ = planned(("qwen35-2b", 1), ("qwen35-122b", 4))  # 16 value heads, with 16 and with 4 key heads
    jobs = []
    worker = SimpleNamespace(call=lambda function, job, timeout_s: jobs.append(job))
    calibrate._tune(points, SimpleNamespace(worker_of=lambda family: worker), 60, lambda status: None)
    assert [job.plan.rank.config.name for job in jobs] == ["qwen35-2b"]


def test_an_interrupted_calibration_resumes(tmp_path, monkeypatch):
    card = replace(CPU, generation=1, peak_flops=1e11, peak_bytes=1e10)
    monkeypatch.setattr(calibrate, "local_gpu", lambda progress: card)
    grid = tmp_path / "grid.yaml"
    grid.write_text("models: [tiny]\npreset: torch\nworkloads: [{seqlens: 32, values: true}, {seqlens: 2x40}]\n")
    options = {"grid": grid, "store": tmp_path / "store"}

    def interrupt(status):
        if status.startswith("timing") and "1 of 2 done" in status:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        layersim.calibrate(**options, progress=interrupt)
    done = layersim.calibrate(**options)
    assert (done.planned, done.measured, done.failures) == (("tiny, TP 1, 2 sequences of 40 tokens",), 1, ())
    assert layersim.calibrate(**options).planned == ()
    samples = [sample for point in store.read("cpu", tmp_path / "store").points for sample in point.samples]
    assert {s.series.values for s in samples if s.series.op == "moe"} == {"random", "balanced", "skewed"}


def test_the_command_prints_its_plan_and_expected_time():
    done = CliRunner().invoke(app, "calibrate qwen35-2b --tp 1 --dry-run --gpu h100 --ignore-shipped")
    assert "qwen35-2b, TP 1, 1 sequence of 8,192 tokens" in done.stdout.splitlines()[0]
    assert "expected:" in done.stdout


def test_points_that_no_installed_backend_can_run_are_left_out_with_a_warning():
    def obstacle(backend):
        return "absent" if backend.op == "linear_fp8" or backend.name == "liger" else None

    workloads = {"seqlens": 512, "dtype": "fp8"}, {"seqlens": 256, "backends": {"norm": "liger"}}, {"seqlens": 128}
    grid, ranks = scope(Grid(models=("qwen35-2b",), tp=(1,), workloads=workloads))
    points, (no_other, named) = plan_points(grid, ranks, CARDS["h200"], set(), 120 * 2**30, obstacle)
    assert [point.job.plan.seqlens for point in points] == [(128,)]
    assert no_other == "some fp8 points are left out: linear backend deep_gemm cannot be used: absent"
    assert named.startswith("some bf16 points are left out: norm backend liger cannot be used: absent")


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_every_shipped_backend_was_measured_with_its_present_code(gpu):
    """After an edit to an adapter or a kernel, calibrate again and ship the result."""
    codes = {}
    for series in {sample.series for point in store.read(gpu, store.SHIPPED).points for sample in point.samples}:
        codes.setdefault((series.op, series.backend, series.dtype, series.phase), set()).add(series.code)
    present = {key: series_of(*key[:2], Values(), phase=key[3]).code for key in codes}
    assert len(codes) > 200
    assert [key for key in codes if present[key] not in codes[key]] == []


@pytest.mark.parametrize("mode", ["prefill", "decode", "train"])
def test_a_users_model_gets_only_the_workloads_whose_ops_it_has(mode):
    grid, _ = scope(load_grid(None, mode), ["llama31-8b"], [1], ["bf16"])
    assert not any(each.expert_ranks or "gdn" in " ".join(each.backends) for each in grid.workloads)
    assert any(each.cp or each.backends for each in grid.workloads)
