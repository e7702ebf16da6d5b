"""Estimates from the shipped data, as users get them."""

import json
import math
import statistics
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layersim
from layersim.backends import backends_for, find_backend
from layersim.estimate import store
from layersim.estimate.estimator import Estimator
from layersim.spec.cards import CARDS
from layersim.spec.models.catalog import model_names
from layersim.spec.models.precision import SCALINGS
from layersim.spec.request.values import Values
from scripts import check_held_out, check_reference
from tests.hf_configs import imported

DATA = Path(__file__).parent.parent / "data"
GPUS = ("h100", "h200")
SIZES = [name for name in model_names() if name.startswith("qwen35")]


def op_ms(result, op):
    return sum(row.ms for row in result.ops if row.op == op)


@pytest.mark.parametrize("gpu", GPUS)
def test_whole_model_runs_are_met_within_4_percent_and_10_at_worst(gpu):
    rows = check_reference.reference_rows(gpu)
    errors = [abs(check_reference.replay(row, True).compute_ms / float(row["compute_ms"]) - 1) for row in rows]
    assert len(errors) >= 8
    assert statistics.median(errors) < 0.04
    assert max(errors) < 0.10


@pytest.mark.parametrize(
    ("with_vllm", "with_flashinfer"),
    [("20", "16"), ("21", "17"), ("22", "18"), ("23", "19"), ("28", "5"), ("29", "6"), ("30", "7"), ("31", "8")],
)
def test_the_speedup_of_flashinfer_over_vllms_gdn_is_that_of_the_whole_model_runs(with_vllm, with_flashinfer):
    runs = {row["run"]: row for row in check_reference.reference_rows()}
    slow, fast = runs[with_vllm], runs[with_flashinfer]
    options = {"gpu": slow["gpu"], "seqlens": slow["seqlens"], "chunk": slow["chunk"] or None}
    found = layersim.compare(slow["model"], backends={"gdn": ["vllm", "flashinfer"]}, **options)
    assert found.variants[1].speedup == pytest.approx(float(slow["compute_ms"]) / float(fast["compute_ms"]), abs=0.04)


@pytest.mark.parametrize("run", check_reference.reference_rows(dtype="fp8-row"), ids=lambda run: run["run"])
def test_fp8_row_runs_are_met_within_8_percent(run):
    assert check_reference.replay(run, True).compute_ms == pytest.approx(float(run["compute_ms"]), rel=0.08)


@pytest.mark.parametrize("gpu", GPUS)
def test_fp8_is_covered_and_beats_bf16_on_a_large_dense_model(gpu):
    _, *variants = layersim.compare("qwen35-27b", dtype=["bf16", *SCALINGS], gpu=gpu).variants
    assert [row.op for variant in variants for row in variant.result.ops if row.source != "interpolated"] == []
    assert all(1.1 < variant.speedup < 2 for variant in variants)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", ["groot-n1.5", "groot-n1.6", "groot-n1.7", "pi0", "pi0.5", "lingbot-vla"])
def test_every_robot_model_is_covered_in_every_dtype(gpu, model):
    for dtype in ("bf16", *SCALINGS):
        result = layersim.simulate(model, dtype=dtype, gpu=gpu)
        assert [row.op for row in result.ops if row.source != "interpolated"] == []
        assert result.compute_ms < result.control.graph_ms < 1.2 * result.compute_ms


@pytest.mark.parametrize("gpu", GPUS)
def test_whole_experts_on_each_rank_are_covered(gpu):
    row_scales = "interpolated" if gpu == "h200" else "projected"
    # With the other scales, Triton's experts stand in for flashinfer's.
    for dtype, source in zip(
        ("bf16", "fp8-row", "fp8", "fp8-tensor"), ("interpolated", row_scales, *["extrapolated"] * 2), strict=True
    ):
        result = layersim.simulate("qwen35-122b", tp=4, ep=True, dtype=dtype, gpu=gpu)
        assert {row.source for row in result.ops if row.op == "moe"} == {source}
        named = layersim.simulate("qwen35-122b", tp=4, ep=True, dtype=dtype, gpu=gpu, backends={"moe": "vllm"})
        assert {row.source for row in named.ops if row.op == "moe"} == {"interpolated"}


def test_training_runs_are_met_in_time_memory_and_speedup():
    rows = check_reference.reference_rows(mode="train")
    results = {row["run"]: check_reference.replay(row, True).to_dict() for row in rows}
    assert list(check_reference.speedup_pairs(rows, dict.fromkeys(results, 1.0)))
    assert list(check_reference.training_misses(rows, results)) == []


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", SIZES)
def test_every_size_is_covered_in_training(gpu, model):
    whole, split = (layersim.simulate(model, mode="train", tp=tp, seqlens=8192, gpu=gpu) for tp in (1, 4))
    assert 0 < split.compute_ms < whole.compute_ms < math.inf
    assert split.warnings == ()


@pytest.mark.parametrize("gpu", GPUS)
def test_122b_cannot_be_trained_on_four_cards(gpu):
    result = layersim.simulate("qwen35-122b", mode="train", tp=4, gpu=gpu)
    memory = result.memory_gib
    assert result.fits is False
    assert memory.weights == pytest.approx(layersim.show("qwen35-122b").parameters * 2 / 4 / 2**30, rel=0.01)
    assert memory.peak > 4 * memory.weights  # with their gradients and AdamW's two moments


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_every_mixer_and_ssd_model_is_covered(gpu, mode):
    cases = [(mixer, "qwen35-9b", {"mixer": mixer}) for mixer in ("gdn", "kda", "comba", "dplr", "ssd", "attention")]
    for op, model, options in [*cases, ("ssd", "mamba2-2.7b", {}), ("ssd", "nemotron-h-56b", {"tp": 8})]:
        result = layersim.simulate(model, mode=mode, gpu=gpu, **options)
        source = "projected" if (op, mode, gpu) == ("kda", "prefill", "h100") else "interpolated"
        assert {row.source for row in result.ops if row.op == op} == {source}, (model, op)
        assert [warning for warning in result.warnings if "projected" not in warning] == [], (model, op)


@pytest.mark.parametrize(
    ("model", "options"), [("pi0.5", {"batch": 8}), ("qwen35-35b", {"cp": 4, "seqlens": 8192})], ids=["robot", "cp"]
)
def test_the_shipped_data_covers_fine_tuning_and_context_parallel_training(model, options):
    result = layersim.simulate(model, mode="train", gpu="h200", **options)
    assert {row.source for row in result.ops if not row.collective} == {"interpolated"}


def test_an_op_that_was_never_measured_is_named():
    with pytest.raises(layersim.LayersimError, match=r"no measurements of its route_sigmoid .*`layersim calibrate`"):
        layersim.simulate("nemotron-3-nano", gpu="h200", backends={"route_sigmoid": "torch"})


def test_calibrating_is_not_advised_for_a_backward_pass_that_calibration_left_out():
    with pytest.raises(layersim.LayersimError, match=r"try it once .* refused .* can be mamba_ssm") as caught:
        layersim.simulate("mamba2-2.7b", mode="train", gpu="h200", backends={"ssd": "fla"})
    assert "layersim calibrate" not in str(caught.value)
    points = [point for point in store.read("h200", mode="train").points if point.subject.startswith("qwen35-2b")]
    reason = Estimator(CARDS["h200"], points, "train").why_not(find_backend("route_sigmoid", "compile"), Values())
    assert "`layersim calibrate --mode train`" in reason


def test_points_that_calibration_never_saw_are_met():
    files = sorted((DATA / "held_out").glob("*.json"))
    assert files
    assert all([check_held_out.report(path) for path in files])


def test_activation_memory_is_that_of_real_runs():
    for entry in json.loads((DATA / "held_out" / "h100.json").read_text()):
        estimated = check_held_out.simulate(entry["point"], "h100").memory_gib.activations
        assert estimated == pytest.approx(entry["activations_gib"], rel=0.15, abs=0.05)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("model", SIZES)
def test_every_size_and_split_is_covered_by_every_gdn_and_attention_backend(gpu, model):
    mixers = zip(
        ("fla", "flash_qla", "flashinfer", "vllm"), ("flash_attn", "flashinfer", "sdpa_cudnn", "vllm"), strict=True
    )
    for gdn, attention in mixers:
        for tp, seqlens in ((1, 128), (2, 65536), (4, "8x1024"), (8, 5000)):
            result = layersim.simulate(
                model, tp=tp, seqlens=seqlens, gpu=gpu, backends={"gdn": gdn, "attention": attention}
            )
            assert [row.op for row in result.ops if row.source != "interpolated"] == []


@pytest.mark.parametrize("gpu", GPUS)
def test_every_backend_has_data(gpu):
    tuning = layersim.tune("qwen35-122b", tp=4, gpu=gpu)
    assert len(tuning.ranking) == 20
    for_other_steps = {("linear", "triton"), ("moe", "triton_decode")}
    for entry in tuning.ranking:
        # Calibration leaves out what must be checked before it is timed.
        calibrated = {name for name, b in backends_for(entry.op).items() if not (b.imitates or b.check_first)}
        usable = {name for name in calibrated - {"triton_train"} if (entry.op, name) not in for_other_steps}
        assert {time.backend for time in entry.times} - {"apart"} == usable


def test_the_fastest_preset_leaves_nothing_out():
    assert layersim.simulate("qwen35-122b", tp=4, gpu="h200", preset="fastest").warnings == ()


def test_a_backward_pass_that_launches_nothing_takes_no_time():
    for model, gpu in (("qwen3-30b", "h200"), ("deepseek-v3", "h100"), ("deepseek-v3", "b200")):
        result = layersim.simulate(model, tp=8, gpu=gpu, mode="train", dtype="bf16")
        ms = {row.phase: row.ms for row in result.ops if row.op == "moe_sum"}
        assert ms["backward"] == 0 < ms["forward"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    model=st.sampled_from(SIZES),
    gpu=st.sampled_from(GPUS),
    tp=st.sampled_from([1, 2, 4, 8]),
    seqlens=st.lists(st.integers(1, 40_000), min_size=1, max_size=5),
    chunk=st.none() | st.integers(8000, 40_000),
)
def test_any_estimate_is_finite_adds_up_and_lies_in_its_range(model, gpu, tp, seqlens, chunk):
    result = layersim.simulate(model, gpu=gpu, tp=tp, seqlens=seqlens, chunk=chunk)
    assert all(0 < row.ms < math.inf for row in result.ops)
    assert sum(row.ms for row in result.ops) == pytest.approx(result.total_ms)
    assert result.compute_range_ms[0] < result.compute_ms < result.compute_range_ms[1]
    assert result.compute_ms > sum(row.roofline_ms or 0 for row in result.ops)
    assert (result.source, result.wall_ms, result.comm_ms > 0) == ("estimated", None, tp > 1)


def test_an_unseen_model_is_marked_and_less_sure():
    models = "qwen35-9b", imported("Qwen3-8B", head_dim=16)
    seen, unseen = (layersim.simulate(model, gpu="h200", seqlens=32768) for model in models)
    assert next(row.source for row in unseen.ops if row.op == "attention") == "extrapolated"
    assert any("extrapolated" in warning for warning in unseen.warnings)
    assert not seen.warnings
    assert unseen.compute_range_ms[1] / unseen.compute_ms > seen.compute_range_ms[1] / seen.compute_ms


def test_a_faster_kernel_raises_the_load_and_slows_the_others():
    slow, fast = (
        layersim.simulate("qwen35-2b", seqlens=32768, gpu="h200", backends={"gdn": name})
        for name in ("vllm", "flashinfer")
    )
    assert fast.load.clock_mhz < slow.load.clock_mhz
    assert 0 < slow.total_ms - fast.total_ms < op_ms(slow, "gdn") - op_ms(fast, "gdn")


def test_gates_and_routing_move_only_the_ops_that_depend_on_them():
    def run(**options):
        return layersim.simulate("qwen35-122b", tp=4, gpu="h200", **options)

    decaying, none = (run(backends={"gdn": "flash_qla"}, gates=gates) for gates in ("decaying", "none"))
    assert op_ms(none, "gdn") > 1.2 * op_ms(decaying, "gdn")
    assert op_ms(run(gates="none"), "gdn") == op_ms(run(), "gdn")
    assert op_ms(run(routing="balanced"), "moe") < 0.95 * op_ms(run(), "moe")


@pytest.mark.parametrize(("gpu", "tp", "fits"), [("h200", 8, True), ("h100", 8, False), ("h200", 4, False)])
def test_whether_397b_fits(gpu, tp, fits):
    result = layersim.simulate("qwen35-397b", tp=tp, gpu=gpu)
    assert result.fits is fits
    assert result.memory_gib.weights == pytest.approx(396_346_350_336 * 2 / tp / 2**30, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "v100"}, "no measurements for --gpu v100; use h100 or h200"),
        ({"gpu": "h200", "backends": {"gdn": "my.own:kernel"}}, "no measurements of it"),
        ({"gpu": "h200", "trace": "traces"}, "--trace records a real run"),
        ({"gpu": "h200", "what_if": {"moe": "2x"}}, "no op 'moe'"),
        ({"gpu": "h200", "what_if": {"gdn": "fast"}}, "such as 2.5x"),
        ({"gpu": "h200", "what_if": {"gdn": "0x"}}, "a number above 0"),
    ],
)
def test_what_cannot_be_estimated_is_refused(options, message):
    with pytest.raises(layersim.LayersimError, match=message):
        layersim.simulate("qwen35-2b", **options)


@pytest.mark.timed
def test_a_thousand_estimates_take_under_30_seconds():
    start = time.process_time()
    for index in range(1000):
        layersim.simulate(SIZES[index % 8], tp=2 ** (index // 8 % 4), seqlens=100 + 37 * index, gpu="h200")
    assert time.process_time() - start < 30


def test_cost_does_not_grow_with_tokens():
    def peak_bytes(tokens):
        tracemalloc.start()
        layersim.simulate("qwen35-122b", tp=4, seqlens=tokens, gpu="h200")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(100_000)
    assert peak_bytes(600_000) < 2**20


@pytest.mark.timed
def test_an_estimate_from_the_shell_takes_at_most_twice_as_long_as_importing_torch():
    def seconds(*args):
        start = time.perf_counter()
        subprocess.run([sys.executable, *args], check=True, capture_output=True)
        return time.perf_counter() - start

    estimate = "-m", "layersim", "run", "qwen35-122b", "--tp", "4", "--gpu", "h200"
    ours, torchs = zip(*((seconds(*estimate), seconds("-c", "import torch")) for _ in range(3)), strict=True)
    assert min(ours) < 2 * min(torchs)


def test_skewed_routing_over_expert_ranks_is_refused_without_a_measurement():
    with pytest.raises(layersim.LayersimError, match="the busiest rank sets the time"):
        layersim.simulate("qwen35-122b", tp=8, ep=True, routing="skewed", gpu="h200")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"what_if": {"gdn": "100x"}}, "below its roofline"), ({"gates": "none"}, "assumed not to matter")],
)
def test_assumptions_are_stated(options, words):
    (warning,) = layersim.simulate("qwen35-2b", gpu="h200", **options).warnings
    assert words in warning
