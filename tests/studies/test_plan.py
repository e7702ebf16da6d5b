import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import layersim
from layersim import LayersimError
from layersim.cli import app
from layersim.report.html import render_page
from layersim.report.layouts import headline, layout_table
from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.results.saved import read_saved
from layersim.step import fastest
from layersim.studies.plan.layouts import layouts_of
from layersim.studies.plan.serving import highest_within
from layersim.studies.plan.training import is_useful_cp

MODEL = "qwen35-2b"
serving = partial(layersim.plan, MODEL, gpu="h200", input=128, output=8, chunk=128)


@pytest.mark.parametrize("curve", [lambda n: n, lambda n: n**4, lambda n: 1 + 1000 * (n // 100), lambda n: n**0.1])
@pytest.mark.parametrize("most", [1, 2, 7, 1024])
def test_the_search_agrees_with_trying_every_load(curve, most):
    for target in (0.5, 1, 1.5, 37, 500, 1e5, 1e15):
        expected = max((n for n in range(1, most + 1) if curve(n) <= target), default=0)
        assert highest_within(lambda n, target=target: curve(n) / target, most) == expected


def test_the_search_goes_on_if_one_request_narrowly_misses():
    tried = set()

    def excess(load, first):
        tried.add(load)
        return first if load == 1 else 0.8 + load / 100

    assert highest_within(partial(excess, first=3), 1024) == 0
    assert tried == {1}
    assert highest_within(partial(excess, first=1.1), 1024) == 20
    assert highest_within(partial(excess, first=1.1), 1) == 0


def names(model, gpus, mode, exchanges=(None,), allows=lambda layout: True):
    found = [Parallelism(**layout) for layout in layouts_of(load_model(model), gpus, mode, exchanges, allows)]
    assert {layout.gpus for layout in found} == {gpus}
    return sorted(layout.describe_replica() for layout in found)


def test_the_layouts_spread_experts_and_training_also_cuts_layers_and_sequences():
    plain = ["TP 1", "TP 1, EP 2", "TP 2", "TP 2 with EP"]
    assert names("qwen35-35b", 2, "serve") == plain
    assert names("qwen35-35b", 2, "train") == sorted([*plain, "TP 1, PP 2", "TP 1, CP 2", "TP 1, CP 2, EP 2"])
    assert "TP 2, EP 2, deepep" in names("qwen35-35b", 2, "serve", ["deepep"])


@pytest.mark.parametrize(
    ("length", "global_batch", "cp", "useful"),
    [(512, 64, 2, True), (8192, 64, 4, False), (16384, 64, 4, True), (8192, 2, 4, True)],
)
def test_a_large_cp_needs_long_sequences_or_a_small_batch(length, global_batch, cp, useful):
    assert is_useful_cp((length,), global_batch, {"cp": cp, "dp": 2}) == useful


def test_a_size_that_is_refused_is_listed_once():
    found = names("qwen35-27b", 4, "train", allows=lambda layout: layout["pp"] == 1)
    assert [name for name in found if "PP" in name] == ["TP 1, PP 2", "TP 1, PP 4"]


def test_each_layout_has_its_highest_concurrency_and_the_figures_of_simulate():
    assumed = {"linear": "1.5x"}
    target = layersim.simulate(MODEL, mode="serve", gpu="h200", input=128, output=8, chunk=128, concurrency=2)
    ranking = serving(2, ttft=(ttft := target.serving.ttft_ms), what_if=assumed)
    assert {(each.options["tp"], each.options["dp"]) for each in ranking.layouts} == {(1, 2), (2, 1)}
    assert ranking.layouts[0].tokens_per_s_per_gpu > ranking.layouts[1].tokens_per_s_per_gpu
    for layout in ranking.layouts:
        options = layout.options
        result = layersim.simulate(MODEL, **options)
        assert (layout.meets, layout.reason, layout.limit, result.gpus) == (True, None, "TTFT", 2)
        assert result.what_if
        assert result.tokens_per_s_per_gpu == layout.tokens_per_s_per_gpu
        more = layersim.simulate(MODEL, **options | {"concurrency": options["concurrency"] + options["dp"]})
        assert result.serving.ttft_ms == layout.ttft_ms <= ttft < more.serving.ttft_ms


def test_failed_layouts_stay_and_the_closest_is_named_in_every_format(tmp_path):
    command = f"plan {MODEL} --gpus 3 --gpu h200,a100 --dtype fp8 --input 128 --output 8 --chunk 128 --tpot 0.01 --json"
    (path := tmp_path / "plan.json").write_text(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    closest, *others = json.loads(path.read_text())["layouts"]
    assert not closest["meets"]
    assert "against a target of 0.01 ms" in closest["reason"]
    assert [each["tokens_per_s_per_gpu"] for each in others] == [None] * 3
    assert {"--tp 3" in each["reason"] or "no FP8" in each["reason"] for each in others} == {True}
    for flags in (["--markdown"], ["--html", str(page := tmp_path / "plan.html")]):
        printed = CliRunner().invoke(app, ["report", str(path), *flags], catch_exceptions=False).stdout
        assert "TP 1, DP 3, H200 comes closest" in printed
    assert "<circle" in page.read_text()
    path.write_text(path.read_text().replace('"dtype"', '"type"'))
    with pytest.raises(LayersimError, match="damaged"):
        read_saved(path)


def test_a_what_if_for_a_collective_leaves_the_layouts_without_it_as_they_are():
    layouts = serving(2, tpot=0.01, what_if={"all_reduce": "2x"}).layouts
    assert all(layout.tokens_per_s_per_gpu for layout in layouts)
    assert {layout.options["tp"]: "what_if" in layout.options for layout in layouts} == {1: False, 2: True}


def test_the_headline_says_if_the_best_layout_needs_equal_requests():
    ranking = layersim.plan("qwen35-35b", 2, gpu="h200", input=32, output=2, chunk=32, tpot=0.01)
    (joined,) = (layout for layout in ranking.layouts if layout.in_unison)
    apart = next(layout for layout in ranking.layouts if layout.options["dp"] == 2 and not layout.in_unison)
    assert joined.options["expert_ranks"] == 2
    text = headline(replace(ranking, layouts=(replace(joined, meets=True), replace(apart, meets=True))))
    assert "needs requests of equal length" in text and "each other is TP 1, DP 2" in text


@pytest.mark.parametrize(("output", "shown"), [(None, "820-1,228"), (40, "40")])
def test_answers_vary_unless_their_length_is_given(output, shown):
    ranking = serving(1, output=output, ttft=0.01)
    assert ranking.layouts[0].options.get("output") == output
    assert ranking.workload == f"serving 128 in and {shown} out"


def test_a_model_that_is_too_large_is_an_answer():
    assert headline(layersim.plan("qwen35-122b", 1, gpu="h200")).startswith("No layout can run")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("qwen35-122b", 0), ("qwen35-122b --fail-unmet", 1), (f"{MODEL} --mode train --fail-unmet", 0)],
)
def test_a_plan_without_a_fitting_layout_fails_only_if_asked_to(arguments, code):
    done = CliRunner().invoke(app, f"plan {arguments} --gpus 1 --gpu h200 --json", catch_exceptions=False)
    assert (done.exit_code, "No layout can run" in done.stderr) == (code, bool(code))
    assert json.loads(done.stdout)["layouts"]


def test_training_keeps_the_global_batch_and_fits():
    ranking = layersim.plan(MODEL, 2, mode="train", seqlens="256k", global_batch=2, gpu="h200")
    best = ranking.layouts[0]
    options, result = best.options, layersim.simulate(MODEL, **best.options)
    assert options["dp"] * options["batch"] * options["accumulate"] == 2
    assert (best.meets, result.fits, result.tokens_per_s_per_gpu) == (True, True, best.tokens_per_s_per_gpu)
    assert options["checkpoint"]
    assert not layersim.simulate(MODEL, **options | {"checkpoint": False, "checkpoint_policy": None}).fits
    assert any(warning.startswith(f"{layout_table(ranking)[1][0][-1]} of the compute") for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, "takes no --tp"),
        ({"expert_ranks": 2}, "takes no --expert-ranks"),
        ({"all2all": "deepep"}, "no layout exchanges"),
        ({"what_if": {"all_reduce": "2x"}, "tpot": 0.01}, "no layout that can run has"),
        ({"global_batch": 8}, "add --mode train"),
        ({"tpot": 0}, "above 0"),
        ({"mode": "decode"}, "serve or train"),
        ({"backends": {"gdn": "nothing"}}, "nothing"),
        ({"what_if": {"moe": "2x"}}, "no op 'moe'"),
    ],
)
def test_bad_input_is_an_error(options, message):
    with pytest.raises(LayersimError, match=message):
        serving(1, **options)


def test_a_plan_of_schema_1_opens():
    ranking = read_saved(Path(__file__).parents[1] / "data" / "formats" / "plan-schema-1.json")
    assert MODEL in render_page(ranking)


def test_the_loads_of_a_layout_share_their_rankings_and_give_the_figures_of_simulate(monkeypatch):
    ranked, rank = [], fastest.rank_backends
    monkeypatch.setattr(fastest, "rank_backends", lambda setup, *rest: ranked.append(setup) or rank(setup, *rest))
    (layout,) = layersim.plan(
        "llama31-8b", 1, gpu="h200", input=32, output=8, chunk=32, preset="fastest", ttft=100
    ).layouts
    steps = [(setup.request.mode, setup.request.seqlens) for setup in ranked]
    assert len(set(steps)) == len(steps) < len(layout.loads)
    assert layersim.simulate("llama31-8b", **layout.options).tokens_per_s_per_gpu == layout.tokens_per_s_per_gpu
