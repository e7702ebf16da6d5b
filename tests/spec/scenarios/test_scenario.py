import csv
import time
from itertools import product
from pathlib import Path

import pytest

from layersim import LayersimError
from layersim.spec.request.workload import parse_seqlens
from layersim.spec.scenarios.files import load_scenario, scenario_names
from layersim.spec.scenarios.settings import MODEL_KEYS, group_of, lengths_of

TABLE = Path(__file__).parents[2] / "data" / "reference" / "flashqla_h200.csv"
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


def doubling(first, last):
    return [2**power for power in range(first.bit_length() - 1, last.bit_length())]


def each(key, *values):
    return [{key: value} for value in values]


SCAN = {"key_heads": 16, "value_heads": 16, "key_dim": 128, "value_dim": 128}
ATTENTION = {"batch": 1, "heads": 16, "kv_heads": 16, "head_dim": 128, "masked": 0}
NORM_PARTS = {"residual": 0, "gate": 0, "weight": 1, "gamma": 1, "beta": 1, "centered": 0}
QWEN35 = (
    each("model", *(f"qwen35-{size}b" for size in (0.8, 2, 4, 9, 27, 35, 122, 397))),
    each("tp", 1, 2, 4, 8),
    each("tokens", 8192),
)
PUBLISHED = {
    "gdn-backward": (
        [{"op": "gdn", "pass": "backward", "gates": "mixed", "split": 8}],
        [SCAN | {"key_heads": heads, "value_heads": heads} for heads in (32, 48, 64)],
        each("tokens", *doubling(16384, 262144)),
        each("backend", "flash_qla", "fla"),
    ),
    "linear-mixers": (
        [{"pass": "forward+backward", "gates": "decaying", "FLA_USE_TMA": "1"}],
        each("tokens", *doubling(256, 65536)),
        [
            {"op": "gdn", "backend": "fla", **SCAN, "l2_norm": 1},
            *({"op": op, "backend": "fla", **SCAN} for op in ("comba", "kda")),
            {"op": "dplr", "backend": "fla", "heads": 16, "key_dim": 128, "value_dim": 128, "bounded": 0},
            *({"op": "open_attention", "backend": "flash_attn", **ATTENTION, "causal": causal} for causal in (0, 1)),
        ],
    ),
    "fp8-producers": (
        [{"op": "padded_norm", **NORM_PARTS}, {"op": "padded_swiglu"}],
        [
            {"batch": batch, "tokens": tokens, "dim": dim}
            for batch, tokens, dim in ((1, 1, 1280), (1, 40, 1536), (1, 51, 2048), (1, 105, 1280), (2, 277, 2048))
        ],
        each("backend", "triton", "torch", "compile"),
    ),
    "rmsnorm": (
        [{"op": "norm", "graphs": True, "zero_centered": 0}],
        each("residual", 0, 1),
        each("hidden", 4096, 6144),
        each("batch", 1, 4, 16, 64),
        each("tokens", *doubling(64, 1024)),
        each("backend", "torch", "flashinfer", "vllm", "sgl_kernel", "triton"),
    ),
    "ssd": (
        [{"op": "ssd", "batch": 16, "heads": 8, "head_dim": 128, "groups": 8, "state_dim": 128, "chunk_size": 64}],
        each("tokens", *doubling(64, 16384)),
        each("backend", "mamba_ssm", "fla"),
    ),
    "qwen35-prefill": (*QWEN35, each("backends.gdn", "flash_qla", "flashinfer", "fla")),
    "qwen35-train": (*QWEN35, each("mode", "train"), each("backends.gdn", "fla", "flash_qla")),
    "vla": (
        each("model", "groot-n1.5", "groot-n1.6", "groot-n1.7", "pi0", "pi0.5", "lingbot-vla"),
        each("dtype", "bf16", "fp8-tensor", "fp8-row", "fp8"),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_scenario_is_its_published_grid(name):
    def plain(settings):
        own = {key: value for key, value in settings.items() if not key.startswith(("dims.", "seqlens"))}
        tokens = {"tokens": sum(parse_seqlens(settings["seqlens"]))} if "seqlens" in settings else {}
        return own | group_of(settings, "dims") | tokens | scenario.environment

    scenario = load_scenario(name)
    expected = [{key: value for part in parts for key, value in part.items()} for parts in product(*PUBLISHED[name])]
    assert [plain(point.settings) for point in scenario.points()] == expected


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
        (TINY + "grid: {seqlens: [8,192, 16,384]}", "line 2: inside brackets or braces 8,192 is ambiguous"),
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
    with pytest.raises(LayersimError, match=r"seqlens=8,192 is ambiguous.*write 8192"):
        scenario.points({"seqlens": ["4k", "8", "192"]})
    with pytest.raises(LayersimError, match="did you mean backend"):
        scenario.points({"backand": "fla"})
