import json
from dataclasses import replace
from pathlib import Path

import pytest

from layersim.report.side_by_side import SideBySide
from layersim.spec.errors import LayersimError
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.modes import Control
from layersim.spec.results.saved import read_result, read_saved
from layersim.spec.results.step import Result

FORMATS = Path(__file__).parents[2] / "data" / "formats"
RESULT, COMPARISON, TUNING = (FORMATS / f"{kind}-schema-1.json" for kind in ("result", "comparison", "tuning"))
TRAINED, ROBOT = (FORMATS / f"result-{kind}-schema-1.json" for kind in ("train", "robot"))


def assert_kept(then, now):
    """`now` may have keys that were added since."""
    if isinstance(then, dict):
        for key in then:
            assert_kept(then[key], now[key])
    elif isinstance(then, list):
        for pair in zip(then, now, strict=True):
            assert_kept(*pair)
    else:
        assert now == (pytest.approx(then, rel=1e-12) if isinstance(then, float) else then)


def edited(tmp_path, source, edit):
    data = json.loads(source.read_text())
    edit(data)
    (path := tmp_path / "edited.json").write_text(json.dumps(data))
    return path


@pytest.mark.parametrize(
    ("path", "kind"),
    [(RESULT, Result), (TRAINED, Result), (ROBOT, Result), (COMPARISON, Comparison), (TUNING, Tuning)],
)
def test_files_of_schema_1_open_whole(path, kind):
    saved = read_saved(path)
    assert type(saved) is kind
    assert_kept(json.loads(path.read_text()), saved.to_dict())


def test_keys_from_a_later_version_are_passed_over(tmp_path):
    path = edited(tmp_path, RESULT, lambda data: (data.update(joules=3), data["ops"][0].update(watts=1)))
    assert read_saved(path) == read_saved(RESULT)


def test_optional_parts_come_back(tmp_path):
    result = replace(read_result(RESULT), control=Control(2, 10, {"vision": 1.5}, 4.0, 250.0, None))
    (path := tmp_path / "robot.json").write_text(json.dumps(result.to_dict()))
    assert read_saved(path) == result


def test_a_file_that_powershell_redirected_opens(tmp_path):
    (path := tmp_path / "wide.json").write_text(RESULT.read_text(), encoding="utf-16")
    assert read_saved(path) == read_saved(RESULT)


@pytest.mark.parametrize(
    ("source", "edit", "message"),
    [
        (RESULT, lambda d: d.update(schema=2), "has schema 2, and this version reads 1; upgrade"),
        (RESULT, lambda d: d.pop("schema"), "is not a result"),
        (RESULT, lambda d: d.pop("model"), r"damaged \(model: field required\); .* `layersim run --json`"),
        (RESULT, lambda d: d["ops"][2].update(ms="fast"), r"ops\[2\].ms: input should be a valid number"),
        (RESULT, lambda d: d["ops"][0].update(ms=float("nan")), r"ops\[0\].ms: nan is out of range"),
        (RESULT, lambda d: d["ops"][0].update(ms=-1), "none of them negative"),
        (RESULT, lambda d: d["ops"].pop(0), "ops add up to 26.8033 ms, but total_ms is 45.57"),
        (RESULT, lambda d: d.update(ops=[], total_ms=0), "ops must hold times"),
        (RESULT, lambda d: d.update(seqlens=[]), "seqlens must hold lengths"),
        (RESULT, lambda d: d.update(seqlens=[10**400]), "out of range"),
        (COMPARISON, lambda d: d.update(variants=[]), "no variant has a result.* `layersim compare --json`"),
        (COMPARISON, lambda d: d["variants"][1].update(speedup=None), "'tp=2' has no speedup"),
        (COMPARISON, lambda d: d["variants"][1]["result"]["ops"].pop(0), "ops add up to"),
        (TUNING, lambda d: [entry.update(fastest="other") for entry in d["ranking"]], "has no time"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, source, edit, message):
    with pytest.raises(LayersimError, match=f"edited.json.*{message}"):
        read_saved(edited(tmp_path, source, edit))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (RESULT.read_text()[:900], "not valid JSON"),
        ("[1, 2]", "is not a result"),
        ('{"traceEvents": []}', "layersim analyze"),
        ((FORMATS / "store-schema-1.json").read_text(), "is not a result"),
    ],
    ids=["empty", "cut", "list", "trace", "store"],
)
def test_other_files_are_refused(tmp_path, text, message):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(LayersimError, match=message):
        read_saved(path)


def test_a_comparison_is_not_one_run():
    with pytest.raises(LayersimError, match="from `compare`, not a single run"):
        read_result(COMPARISON)


@pytest.mark.parametrize(
    ("change", "differences"),
    [
        ({"tp": 2, "dtype": "fp8", "preset": "torch"}, []),
        ({"seqlens": (4096,)}, ["workload"]),
        ({"chunk": 2048}, ["workload"]),
        ({"mode": "train"}, ["workload"]),
        ({"control": Control(2, 10, {}, None, None, None)}, ["workload"]),
        ({"gpu": "h200", "source": "estimated"}, ["card", "source"]),
        ({"gates": "none"}, ["gates"]),
        ({"model": "dense", "gates": None}, ["model"]),
    ],
)
def test_runs_side_by_side_say_what_would_mislead(change, differences):
    result = read_result(RESULT)
    pair = SideBySide({"a": result, "b": replace(result, **change)})
    assert list(pair.differences) == differences
    assert len(pair.warnings) == len(differences)


def test_long_lists_of_lengths_are_compared_in_full():
    lengths = tuple(range(1000, 1100))
    first, second = (replace(read_result(RESULT), seqlens=s) for s in (lengths, (1000, 1002, 1002, 1002, *lengths[4:])))
    assert list(SideBySide({"a": first, "b": second}).differences) == ["workload"]


def test_a_sweep_of_schema_1_opens_whole():
    path = FORMATS / "sweep-schema-1.json"
    then, now = json.loads(path.read_text()), read_saved(path).to_dict()
    assert len(then["rows"]) == 3
    for old, new in zip(then["rows"], now["rows"], strict=True):
        assert {key: new[key] for key in old} == old


def test_training_steps_do_the_same_work_unless_their_micro_batches_differ():
    first = read_result(TRAINED)

    def differences(**changes):
        training = replace(first.training, options=replace(first.training.options, **changes))
        return list(SideBySide({"a": first, "b": replace(first, training=training)}).differences)

    assert (differences(checkpoint=False), differences(accumulate=4)) == ([], ["workload"])
