import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import layersim
from layersim.estimate import store, store_format
from layersim.spec.calls import Shape
from tests.estimate.made_up import CARD, linear, point, sample

FIXTURES = Path(__file__).parent.parent / "data" / "formats"


def test_a_point_comes_back_as_it_was_saved(tmp_path):
    shape = Shape.of(70, (32, 32, 6), (100, 0, 0), heads=8, kv_heads=1, head_dim=256)
    saved = point(sample(linear(128), 0.5, rested_ms=0.25), sample(shape, 2.0, "attention"), rested_clock_mhz=2100)
    store.save(CARD, [saved], tmp_path)
    contents = store.read("toy", tmp_path)
    assert (contents.card, contents.points, contents.warnings) == (CARD, (saved,), ())


def test_stores_merge_by_copying_and_a_file_copied_twice_counts_once(tmp_path):
    first = store.save(CARD, [point(sample(linear(128), 1.0))], tmp_path / "a")
    store.save(CARD, [point(sample(linear(256), 2.0))], tmp_path / "b")
    assert len(store.read("toy", tmp_path / "b").points) == 1
    shutil.copytree(tmp_path / "a", tmp_path / "b" / "from a colleague")
    shutil.copy(first, tmp_path / "b" / "renamed.json")
    assert sorted(p.samples[0].ms for p in store.read("toy", tmp_path / "b").points) == [1.0, 2.0]


def test_concurrent_writers_lose_nothing_and_readers_see_no_partial_file(tmp_path):
    def write_and_read(tokens):
        store.save(CARD, [point(sample(linear(tokens), 1.0))], tmp_path)
        return store.read("toy", tmp_path).warnings

    with ThreadPoolExecutor(8) as threads:
        assert not any(threads.map(write_and_read, range(1, 41)))
    assert len(store.read("toy", tmp_path).points) == len(list(tmp_path.iterdir())) == 40


def edited(change):
    def damage(text):
        data = json.loads(text)
        change(data)
        return json.dumps(data)

    return damage


DAMAGE = {
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "another kind of JSON": lambda text: "[1, 2]",
    "a later schema": edited(lambda data: data.update(schema=2)),
    "a negative time": edited(lambda data: data["points"][0]["samples"][0].__setitem__(3, -5)),
    "a time that is not a number": edited(lambda data: data["points"][0]["samples"][0].__setitem__(3, float("nan"))),
    "a missing table": edited(lambda data: data.pop("series")),
    "a dangling index": edited(lambda data: data["points"][0]["samples"][0].__setitem__(0, 7)),
    "a misnamed size": edited(lambda data: data["dims"].__setitem__(0, {"inptus": 1, "outputs": 1})),
    "a size of zero": edited(lambda data: data["dims"].__setitem__(0, {"inputs": 0, "outputs": 0})),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_reported_skipped_and_kept(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LAYERSIM_STORE", str(tmp_path))
    clean = layersim.simulate("qwen35-2b", gpu="h200")
    path = tmp_path / "h200.damaged.json"
    text = DAMAGE[damage](store_format.dumps(store.read("h200").card, [point(sample(linear(128), 1.0))]))
    path.write_text(text)
    result = layersim.simulate("qwen35-2b", gpu="h200")
    assert result.total_ms == clean.total_ms
    assert [str(path) in warning for warning in result.warnings] == [True]
    assert path.read_text() == text


def test_a_file_of_schema_1_opens_whole():
    """Written by a real run. Users keep such files, so this one is never regenerated."""
    (found,) = (point for point in store.read("h200", FIXTURES, shipped=False).points if point.mode == "prefill")
    raw = json.loads((FIXTURES / "store-schema-1.json").read_text())["points"][0]
    assert found.subject == "qwen35-122b, TP 4, 16 sequences of 1,024 tokens"
    assert [round(s.ms * 1e3, 3) for s in found.samples] == [row[3] for row in raw["samples"]]
    gdn = next(s for s in found.samples if s.series.op == "gdn" and s.calls)
    assert (gdn.series.backend, gdn.series.version, gdn.series.values) == ("flashinfer", "0.6.14", "init")
    assert (gdn.shape.lengths, gdn.shape["value_heads"], gdn.calls) == ((1024,) * 16, 16, 3)


def test_the_shipped_data_is_small_and_sound():
    assert sum(path.stat().st_size for path in store.SHIPPED.parent.rglob("*")) < 5e6
    for gpu in ("h100", "h200"):
        contents = store.read(gpu)
        assert contents.points
        assert not contents.warnings


@pytest.mark.parametrize("gpu", ["h100", "h200"])
@pytest.mark.parametrize("op", ["attention", "open_attention"])
def test_the_shipped_attention_of_the_torch_backend_ran_cudnn(gpu, op):
    """PyTorch's choice of kernel is global state, which another backend in the same process can leave changed."""
    samples = (sample for point in store.read(gpu).points for sample in point.samples)
    own = [sample for sample in samples if (sample.series.op, sample.series.backend) == (op, "torch")]
    assert own
    assert [s.shape for s in own if not any(kernel.name.startswith("cudnn_generated") for kernel in s.kernels)] == []
