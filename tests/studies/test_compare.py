import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import layersim
from layersim.cli import app
from layersim.studies.compare import statistics

MAIN = {"model": "qwen35-122b", "tp": 4, "gpu": "h200"}


def op_ms(result, op):
    return sum(row.ms for row in result.ops if row.op == op)


def test_each_variant_has_the_ops_speedup_its_share_and_the_models():
    comparison = layersim.compare(**MAIN, backends={"gdn": ["fla", "flashinfer"]})
    fla, flashinfer = (layersim.simulate(**MAIN, backends={"gdn": name}) for name in ("fla", "flashinfer"))
    variant = comparison.variants[1]
    assert (comparison.baseline, variant.name) == ("gdn=fla", "gdn=flashinfer")
    assert variant.op_speedup == pytest.approx(op_ms(fla, "gdn") / op_ms(flashinfer, "gdn"))
    assert variant.op_share == pytest.approx(op_ms(flashinfer, "gdn") / flashinfer.total_ms)
    assert variant.speedup == pytest.approx(fla.total_ms / flashinfer.total_ms)
    assert 1 < variant.interval[0] < variant.speedup < variant.interval[1]


def test_a_step_that_waits_for_the_host_follows_each_variants_own_launches():
    first, second = layersim.compare(**MAIN, seqlens="4x600", backends={"gated_norm": ["vllm", "torch"]}).variants
    assert second.result.host.launches > first.result.host.launches
    assert second.step_speedup == pytest.approx(first.result.host.launches / second.result.host.launches)


def test_one_backend_is_set_against_the_presets_own():
    names = [variant.name for variant in layersim.compare(**MAIN, backends={"gdn": "fla"}).variants]
    assert names == ["gdn=flashinfer", "gdn=fla"]


def test_a_variant_that_cannot_run_is_a_row_and_the_next_is_the_baseline():
    comparison = layersim.compare("qwen35-27b", gpu="h200", tp=[3, 2, 4])
    failed, baseline, wider = comparison.variants
    assert "use 1, 2, 4 or 8" in failed.error
    assert (failed.speedup, baseline.speedup, comparison.baseline) == (None, 1, "tp=2")
    assert 1 < wider.speedup < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to compare"),
        ({"backends": {"gdn": ["fla", "flaa"]}}, "did you mean fla"),
        ({"preset": ["vllm", "vlm"]}, "unknown preset"),
        ({"gates": ["init", "nnoe"]}, "unknown --gates"),
        ({"tp": [3, 5]}, "no variant can run"),
        ({"what_if": {"ssd": "2x"}}, "no op 'ssd'"),
    ],
)
def test_bad_input_is_an_error_and_not_a_row(options, message):
    with pytest.raises(layersim.LayersimError, match=message):
        layersim.compare(**(MAIN | options))


def test_what_if_follows_amdahls_law_and_is_an_upper_bound():
    base = layersim.simulate(**MAIN)
    result = layersim.simulate(**MAIN, what_if={"gdn": "2.5x", "moe": "roofline"})
    roofline_ms = next(row.roofline_ms for row in base.ops if row.op == "moe")
    assert result.total_ms == pytest.approx(base.total_ms - 0.6 * op_ms(base, "gdn") - op_ms(base, "moe") + roofline_ms)
    assert result.to_dict()["what_if"] == {
        "ops": {"gdn": "2.5x", "moe": "roofline"},
        "baseline_total_ms": base.total_ms,
        "speedup": base.total_ms / result.total_ms,
        "upper_bound": True,
        "step_speedup": base.step_ms / max(base.host_ms, result.total_ms),
    }
    _, twice, fourfold = layersim.compare(**MAIN, what_if={"gdn": ["2x", 4]}).variants
    assert (twice.op_speedup, fourfold.op_speedup, twice.upper_bound) == (2, 4, True)


def test_measured_variants_are_interleaved_and_a_difference_within_the_noise_is_a_tie(monkeypatch):
    model = replace(layersim.simulate(**MAIN), source="measured")
    times = {"a": [100, 102, 98], "b": [99, 101, 97], "c": [80, 81, 79]}
    order = []

    def evaluate(setup, progress):
        order.append(setup.name)
        return replace(model, ops=(replace(model.ops[0], ms=times[setup.name].pop()),))

    monkeypatch.setattr(statistics, "evaluate", evaluate)
    candidates = [statistics.Candidate(name, type("Setup", (), {"name": name, "estimator": None})) for name in times]
    _, close, clear = statistics.run_comparison(candidates, (), 3, lambda status: None).variants
    assert "".join(order) == "abccbaabc"
    assert (close.tie, clear.tie, clear.speedup) == (True, False, 1.25)
    assert close.interval[0] < 1 < close.interval[1]


@pytest.mark.parametrize(("freedom", "tabulated"), [(2, 4.303), (4, 2.776), (18, 2.101)])
def test_students_t(freedom, tabulated):
    assert statistics._t_quantile(freedom) == pytest.approx(tabulated, rel=0.01)


def test_a_wrong_kernel_gets_no_speedup_and_the_others_go_on():
    names = ["torch", *(f"tests.kernels_under_test:{name}" for name in ("three_percent_high", "slow_swiglu"))]
    comparison = layersim.compare("tiny", device="cpu", seqlens=64, backends={"swiglu": names}, rounds=2)
    _, wrong, slow = comparison.variants
    assert (wrong.speedup, wrong.result) == (None, None)
    assert "does not match the reference" in wrong.error
    assert slow.op_speedup < 0.5
    assert comparison.rounds == 2


def test_tune_writes_what_fastest_uses_and_keeps_a_named_backend(tmp_path):
    options = MAIN | {"backends": {"gdn": "fla"}}
    tuning = layersim.tune(**options, output=tmp_path / "mine.yaml")
    from_file, on_the_spot = (
        layersim.simulate(**MAIN, preset=tmp_path / "mine.yaml"),
        layersim.simulate(**options, preset="fastest"),
    )
    assert from_file.ops == on_the_spot.ops
    assert tuning.backends["gdn"] == "fla"
    assert from_file.total_ms < layersim.simulate(**options).total_ms
    for entry in tuning.ranking:
        times = {time.backend: time.ms for time in entry.times}
        assert times[entry.fastest] <= min(times.values()) / 0.98


def test_the_commands_print_json_and_reports_of_100_columns(tmp_path):
    def command(*args):
        return CliRunner().invoke(app, list(map(str, args)))

    common = "qwen35-122b", "--tp", 4, "--gpu", "h200"
    asked = "compare", *common, "--backend", "gdn=fla,flash_qla,my.own:kernel", "--what-if", "gdn=2.5x"
    variants = json.loads(command(*asked, "--json").stdout)["variants"]
    assert [variant["name"] for variant in variants] == [
        "gdn=fla",
        "gdn=flash_qla",
        "gdn=my.own:kernel",
        "what if gdn=2.5x",
    ]
    assert [variant["speedup"] is None for variant in variants] == [False, False, True, False]
    for done, words in (
        (command(*asked), "upper bound"),
        (command("tune", *common, "-o", tmp_path / "p.yaml"), "wrote"),
    ):
        assert words in done.stdout
        assert max(map(len, done.stdout.splitlines())) <= 100


def test_a_speedup_between_layouts_counts_their_replicas():
    options = {"model": "qwen35-2b", "gpu": "h200", "mode": "train", "backends": {"gdn": "fla"}}
    one, two = layersim.compare(**options, dp=[1, 2]).variants
    assert 1.5 < two.speedup < 2
    assert two.speedup == pytest.approx(two.result.tokens_per_s / one.result.tokens_per_s)
    assert two.step_speedup == pytest.approx(2 * two.result.tokens_per_s_per_gpu / one.result.tokens_per_s_per_gpu)
    assert two.op_speedup is None


def test_the_command_compares_layouts_and_says_when_more_gpus_pass_its_gate():
    done = CliRunner().invoke(app, "compare qwen35-2b --gpu h200 --dp 1,2 --fail-below 1.5 --json")
    assert [variant["speedup"] for variant in json.loads(done.stdout)["variants"]] == [1, 2]
    assert (done.exit_code, "its speedup for each GPU is 1.000x" in done.stderr) == (0, True)


@pytest.mark.parametrize("option", ["dp", "pp", "cp", "expert-ranks", "all2all", "checkpoint-policy"])
def test_run_refuses_a_list_of_layouts(option):
    with pytest.raises(layersim.LayersimError, match=f"--{option} has 2 values"):
        CliRunner().invoke(app, f"run tiny --{option} 1,2", catch_exceptions=False)


def test_an_exchange_applies_only_to_the_variants_that_have_one():
    options = {
        "model": "qwen35-35b",
        "gpu": "h200",
        "dp": 2,
        "seqlens": 1024,
        "all2all": ["deepep", "deepep_low_latency"],
    }
    variants = layersim.compare(**options, expert_ranks=[1, 2]).variants
    assert [variant.result.all2all for variant in variants] == [None, "deepep", "deepep_low_latency"]
    assert variants[0].name == "expert_ranks=1"


def test_replicas_that_share_experts_are_not_priced_on_the_steps_of_independent_ones():
    stream = {"mode": "serve", "input": 32, "output": 2, "chunk": 32, "rate": 1, "requests": 2}
    apart, joined = layersim.compare("qwen35-35b", gpu="h200", dp=2, expert_ranks=[1, 2], **stream).variants
    assert joined.speedup == pytest.approx(apart.result.total_ms / joined.result.total_ms)
