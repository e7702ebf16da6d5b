import csv
import time
from pathlib import Path

import pytest

from layersim import LayersimError
from layersim.spec.scenario_files import load_scenario, scenario_names
from layersim.spec.settings import MODEL_KEYS, lengths_of
from layersim.spec.workload import parse_seqlens

TABLE = Path(__file__).parents[1] / "data" / "reference" / "flashqla_h200.csv"
NORM = "set: {op: norm, backend: torch}\n"
TINY = "set: {model: tiny}\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return load_scenario(tmp_path / "mine.yaml")

    return loaded


def test_the_shipped_scenarios_have_their_published_sizes():
    sizes = {name: len(load_scenario(name).points()) for name in scenario_names()}
    expected = {
        "gdn-forward": 9 * 19 * 3,
        "gdn-backward": 3 * 5 * 2,
        "rmsnorm": 5 * 2 * 4 * 5 * 2,
        "qwen35-prefill": 96,
    }
    assert sizes.items() >= expected.items()
    assert not {"calibration", "prefill"} & set(sizes)


def test_gdn_forward_is_the_grid_of_flashqlas_table():
    rows = csv.DictReader(TABLE.read_text().splitlines())
    ours = (point.settings for point in load_scenario("GDN_Forward").points({"backend": "flash-qla"}))
    assert [(s["dims.key_heads"], s["dims.value_heads"], lengths_of(s)) for s in ours] == [
        (int(row["key_heads"]), int(row["value_heads"]), parse_seqlens(row["seqlens"])) for row in rows
    ]


def test_a_split_is_seeded_and_keeps_every_token():
    first, again, other = (lengths_of({"seqlens": "16k", "split": 8, "seed": seed}) for seed in (0, 0, 1))
    assert first == again != other
    assert (len(first), sum(first)) == (8, 16384)
    assert lengths_of({"seqlens": 8, "split": 8}) == (1,) * 8


def test_a_file_as_people_write_it_means_the_same(load):
    clean = load(NORM + "grid:\n  dims.hidden: [8192]\n  seqlens: [8192, 64]\n  pass: forward+backward\n")
    messy = load(
        "\ufeffSet: {OP: norm, Backend: torch}\r\nGRID:\r\n  Dims: [{Hidden: 8k}]\r\n"
        "  SeqLens:\r\n  - 8,192\r\n  - 64\r\n  Pass: Forward + Backward\r\n"
    )

    def meant(scenario):
        return [point.settings | {"seqlens": lengths_of(point.settings)} for point in scenario.points()]

    assert meant(messy) == meant(clean)


def test_an_entry_can_set_the_op_its_backend_and_its_sizes_together(load):
    scenario = load(
        "env: {FLA_USE_TMA: true}\nset: {pass: forward+backward}\ngrid:\n  seqlens: [256, 512]\n  mixer:\n"
        "  - {label: delta, op: gdn, backend: fla, dims: {key_heads: 16}}\n"
        "  - {op: attention, backend: flash_attn, pass: forward}\n"
    )
    first, second, *_ = scenario.points()
    assert (scenario.kind, scenario.environment) == ("op", {"FLA_USE_TMA": "1"})
    assert (first.labels["mixer"], first.backend, first.settings["dims.key_heads"]) == ("delta", "fla", 16)
    assert (first.settings["pass"], second.settings["pass"]) == ("forward+backward", "forward")


def test_a_model_file_is_found_beside_the_scenario(load, tmp_path):
    (tmp_path / "own.yaml").touch()
    assert load("grid: {model: own.yaml}").points()[0].settings["model"] == str(tmp_path / "own.yaml")


def test_a_models_axes_are_the_options_of_simulate():
    assert {"tp", "dtype", "chunk", "preset", "backends", "what_if", "gpu"} <= set(MODEL_KEYS)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TINY + "gird: {tp: [1]}", "did you mean grid"),
        (TINY + "grid: {seqlen: [1]}", r"grid.seqlen\[0\].*did you mean seqlens"),
        (TINY + "grid: {tp: [1], TP: [2]}", "duplicate key"),
        (TINY + "grid: {tp: []}", "must not be empty"),
        (TINY + "grid: {tp: [1, 0]}", r"grid.tp\[1\].*from 1"),
        (TINY + "grid: {tp: [1, 1]}", "'1' twice"),
        (TINY + "grid: {tp: [1], more: [{tp: 2}]}", "both set tp"),
        (TINY + "grid: {seqlens: [8,192, 16,384]}", "line 2: seqlens: inside brackets 8,192 is ambiguous"),
        (TINY + "grid: {inter_node_bandwidth: [.nan]}", "finite"),
        (TINY + "grid: {dtype: [fp9]}", "did you mean fp8"),
        (TINY + "grid: {mode: [prefill, trian]}", r"grid.mode\[1\].*did you mean train"),
        (TINY + "grid: {mixer: [kda, cobma]}", "did you mean comba"),
        (TINY + "grid: {views: [1, 0]}", r"grid.views\[1\].*from 1"),
        (TINY + "grid: {timeout: [-1]}", "above 0"),
        (TINY + "grid: {ep: [maybe]}", "true or false"),
        (TINY + "grid: {trace: [here]}", "unknown key 'trace'"),
        (TINY + "grid: {backends.gdn: ['os:getcwd']}", "never imports"),
        (TINY + "x: tq\ngrid: {tp: [1]}", "unknown x axis"),
        (TINY + "schema: 2\ngrid: {tp: [1]}", "reads schema 1"),
        ("grid: {tp: [1]}", "needs model"),
        ("grid: {op: [norm]}", "needs backend"),
        ("grid: {op: [norm], backend: ['os:getcwd']}", "never imports"),
        (NORM + "grid: {dims.hidden: [-1]}", "from 0 to"),
        (NORM + "grid: {dims: [4096]}", "keys with values"),
        (NORM + "grid: {tp: [2]}", "unknown key 'tp'"),
        (NORM + "env: {LD_PRELOAD: 1}\ngrid: {seqlens: [1]}", "library's switch"),
        (NORM + "env: {TRITON_PTXAS_PATH: 1}\ngrid: {seqlens: [1]}", "library's switch"),
        (NORM + "env: {FLASHINFER_NVCC: ./mine}\ngrid: {seqlens: [1]}", "library's switch"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, words):
    with pytest.raises(LayersimError, match=f"mine.yaml: .*{words}"):
        load(text)


def test_a_huge_grid_is_refused_before_it_is_built(load):
    started, axis = time.monotonic(), list(range(1, 301))
    with pytest.raises(LayersimError, match="8,100,000,000 points and the limit is 5,000"):
        load(TINY + f"grid: {{tp: &a {axis}, batch: *a, seqlens: *a, chunk: *a}}")
    assert time.monotonic() - started < 5


def test_filters_take_labels_values_and_lengths_in_any_spelling():
    scenario = load_scenario("gdn-forward")
    kept = scenario.points({"value_heads": 64, "seqlens": ["8k", "4x8192"], "Backend": "FLA"})
    assert [(*point.labels.values(),) for point in kept] == [
        ("16/64 (397B/122B TP1)", "1x8192", "fla"),
        ("16/64 (397B/122B TP1)", "8192x4", "fla"),
    ]
    assert len(scenario.points({"heads": "8/24 (27b tp2)"})) == 19 * 3
    assert len(load_scenario("qwen35-prefill").points({"backend": "fla", "tp": [4, 8]})) == 16
    with pytest.raises(LayersimError, match="backend can be flash_qla, flashinfer or fla"):
        scenario.points({"backend": ["fla", "flq"]})
    with pytest.raises(LayersimError, match="did you mean backend"):
        scenario.points({"backand": "fla"})
