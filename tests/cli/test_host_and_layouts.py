"""What the commands say when the host bounds a step, and when layouts use different numbers of GPUs."""

import csv
import html
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import layersim
from layersim.cli import app
from layersim.report.comparison import best_layout, host_remarks, ranking_notes, ranking_table, variant_table
from layersim.report.side_by_side import SideBySide
from layersim.spec.results.comparison import BackendTime, OpRanking, Tuning
from layersim.spec.results.saved import read_result
from layersim.spec.results.step import Host

SHORT = "qwen35-122b --tp 4 --seqlens 4x600 --gpu h200"
OLD = read_result(Path(__file__).parents[1] / "data" / "formats" / "result-schema-1.json")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reports(command):
    """The terminal's text and the page's, without line breaks."""
    done = CliRunner().invoke(app, [*command.split(), "--html", "page.html"], catch_exceptions=False)
    assert done.exit_code == 0
    assert max(map(len, done.stdout.splitlines())) <= 100
    page = html.unescape(re.sub("<.*?>", " ", Path("page.html").read_text().partition("<body>")[2]))
    return " ".join(done.stdout.split()), " ".join(page.split())


def step(gpu_ms, launches=1000, source="interpolated", **changes):
    row = replace(OLD.ops[0], ms=gpu_ms, source=source)
    return replace(OLD, **{"ops": (row,), "host": Host("vLLM", 100, launches), **changes})


def test_a_short_moe_prefill_waits_for_the_host_as_in_vllm():
    """vLLM takes 144 ms for this step."""
    for text in reports(f"run {SHORT}"):
        times = re.search(r"takes (\S+) ms, bound by the host; the GPU is busy for (\S+) ms", text)
        assert float(times[1]) == pytest.approx(144, rel=0.12)
        assert float(times[2]) < 60
        assert all(words in text for words in ("vLLM at --host-us", "on 4 GPUs", "vLLM's budget", "--host-us 0"))


def test_a_faster_kernel_gains_nothing_there_until_the_host_is_as_fast_as_the_report_says():
    def assumed(**options):
        asked = {"tp": 4, "seqlens": "4x600", "gpu": "h200", "what_if": {"moe": "2x"}}
        return layersim.compare("qwen35-122b", **asked, **options).variants[1]

    assert (assumed().step_speedup, assumed().speedup > 1.15) == (1, True)
    for text in reports(f"compare {SHORT} --what-if moe=2x"):
        assert "The host hides all of the GPU's gain for what if moe=2x" in text
    even_us = float(re.search(r"a host faster than (\S+) us", text)[1])
    for host_us in (0, even_us):
        variant = assumed(host_us=host_us)
        assert variant.step_speedup == pytest.approx(variant.speedup, rel=0.02)
    assert assumed(host_us=1.1 * even_us).result.host_bound


@pytest.mark.parametrize(
    ("before", "after", "step_speedup", "words"),
    [
        (step(200), step(125), "1.600x", ""),
        (step(120), step(80), "1.200x", "The host hides part of the GPU's gain for b. .* faster than 80 us"),
        (step(90), step(60), "1.000x", "The host hides all of the GPU's gain for b. .* faster than 60 us"),
        (step(90), step(60, 1250), "0.800x", "The host hides all .* faster than 48 us.* 1,000 for a; 1,250 for b"),
        (step(60), step(70, 800), "1.250x", "A step that waits for the host .* 1,000 for a; 800 for b"),
        (step(60), step(70), "1.000x", "The baseline's step waits for the host"),
    ],
    ids=["shown", "part", "all", "more launches", "fewer launches", "hidden loss"],
)
def test_what_the_host_does_to_a_gain_is_said(before, after, step_speedup, words):
    comparison = SideBySide({"a": before, "b": after}).comparison
    headers, (_, row) = variant_table(comparison)
    assert row[headers.index(">step speedup")] == step_speedup
    said = " ".join(host_remarks(comparison))
    assert re.match(words, said) and bool(said) == bool(words)


def test_a_run_without_a_host_is_compared_by_the_gpus_time_alone():
    runs = SideBySide({"old": step(90, host=None), "new": step(60)})
    assert [(variant.speedup, variant.step_speedup) for variant in runs.comparison.variants] == [(1, None), (1.5, None)]
    assert "Only the GPU's times are compared" in next(host_remarks(runs.comparison))


def test_an_ep_that_would_do_nothing_is_refused():
    command = "run qwen35-35b --mode train --dp 8 --fsdp --ep --gpu h200"
    with pytest.raises(layersim.LayersimError, match=r"--ep .* --tp is 1"):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.mark.parametrize(("gpu", "best"), [("h200", 2), ("h100", 4)])
def test_the_layout_that_fits_with_the_best_rate_for_each_gpu_is_crowned(gpu, best):
    for tp in (8, 4, 2):
        Path(f"tp={tp}").write_text(json.dumps(layersim.simulate("qwen35-122b", tp=tp, gpu=gpu).to_dict()))
    for text in (*reports(f"compare qwen35-122b --tp 8,4,2 --gpu {gpu}"), *reports("report tp=8 tp=4 tp=2")):
        assert f"tp={best} gives the most tokens a second for each GPU" in text
        assert re.findall(r"tp=(\d) \1 [\d,]+ ", text) == (["2", "4", "8"] if best == 2 else ["4", "8", "2"])


def test_nothing_is_crowned_if_nothing_fits():
    runs = SideBySide({"a": step(200, fits=False), "b": step(150, tp=2, fits=False)})
    assert best_layout(runs.comparison) == "None of these layouts fits the card."


def test_saved_runs_are_ranked_across_replicas_but_not_across_workloads():
    trained = [layersim.simulate("qwen35-2b", mode="train", dp=dp, gpu="h200") for dp in (4, 1)]
    runs = SideBySide(dict(zip("ab", trained, strict=True)))
    assert runs.ranks_layouts and " b gives the most" in best_layout(runs.comparison)
    assert not SideBySide({"a": step(200), "b": step(150, tp=2, seqlens=(64,))}).ranks_layouts


def test_projected_times_are_marked_in_comparisons_and_rankings():
    comparison = SideBySide({"a": step(200), "b": step(150, source="projected")}).comparison
    assert [row[-1] for row in variant_table(comparison)[1]] == ["baseline", "projected"]
    times = BackendTime("fla", 1, "projected"), BackendTime("vllm", 2, "interpolated")
    tuning = Tuning({}, (OpRanking("gdn", "vllm", "fla", times),), comparison, None)
    assert ranking_table(tuning)[1] == [["gdn", "vllm", "2.00", "fla", "^1.00", ""]]
    assert [note[:27] for note in ranking_notes(tuning)] == ["^ projected from the H200's"]


def sweep(grid, settings=""):
    Path("mine.yaml").write_text(f"set: {{model: qwen35-122b, {settings}}}\ngrid: {grid}")
    return reports("sweep mine.yaml --gpu h200 -o out")


def test_a_sweep_gives_both_speedups():
    for text in sweep("{seqlens: [4x600, 32k], gain: [{}, {what_if.moe: 2x}]}", "tp: 4"):
        assert "At 2 points the step waits for the host, which hides all of the GPU's gain at 1 of them" in text
        assert "a host faster than" in text
    _, short, _, long = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert (float(short["speedup"]) > 1.15, float(short["step_speedup"])) == (True, 1)
    assert float(long["step_speedup"]) == pytest.approx(float(long["speedup"])) and float(long["speedup"]) > 1.05


def test_a_sweep_over_layouts_crowns_the_best_rate_that_fits():
    assert "With tp 2, each GPU gives the most tokens a second" in sweep("{tp: [1, 2, 4, 8]}")[1]
