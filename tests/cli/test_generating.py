import json

import pytest
from typer.testing import CliRunner

from layersim.cli import app, lists
from layersim.measure.op.inputs import shape_of
from layersim.planning.modes import plan_of
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import Options, make_request
from layersim.studies.compare import LISTABLE
from layersim.studies.sweep.bench import bench_scenario
from layersim.studies.sweep.op_points import backend_and_shape
from layersim.studies.tune import file_and_length

SERVE = "qwen35-2b --gpu h200 --mode serve --input 128 --requests 4 --chunk 128"


def invoke(command):
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_run_has_every_option_and_compare_every_list():
    text = CliRunner().invoke(app, ["run", "--help"], env={"COLUMNS": "200"}).stdout
    flags = {"--" + name.replace("_", "-") for name in Options.__annotations__.keys() - {"backends"}}
    assert flags <= set(text.split())
    assert {"tp", "ep", *lists.SPLITTERS} == set(LISTABLE)


@pytest.mark.parametrize(
    ("option", "text", "values"),
    [
        ("input", "8,192", ["8192"]),
        ("input", "512,1k", ["512", "1k"]),
        ("input", "819-1,024", ["819-1024"]),
        ("output", "100-200,300-400", ["100-200", "300-400"]),
        ("prefix", "0,512", ["0", "512"]),
        ("concurrency", "8,128", ["8", "128"]),
        ("concurrency", "512,1,024", ["512", "1024"]),
        ("rate", "0.5,0.25", ["0.5", "0.25"]),
    ],
)
def test_a_comma_divides_a_list_or_groups_digits(option, text, values):
    assert lists.SPLITTERS[option](text) == values


@pytest.mark.parametrize(
    ("save", "output", "mode", "expected"),
    [
        (None, "1024", "prefill", ("1024", None)),
        (None, "1k.yaml", "serve", ("1k.yaml", None)),
        (None, "819-1,024", "SERVE", (None, "819-1,024")),
        ("a.yaml", 1024, "serve", ("a.yaml", "1024")),
        (None, "0", "serve", (None, "0")),
    ],
)
def test_tune_tells_a_length_from_a_file(save, output, mode, expected):
    assert file_and_length(save, output, mode) == expected


def test_tune_refuses_two_files():
    with pytest.raises(LayersimError, match="both name the preset's file"):
        file_and_length("a.yaml", "b.yaml", "serve")


def test_show_adds_the_drafter_and_halves_the_cache():
    plain, drafting = (json.loads(invoke(f"show qwen35-2b --json {more}")) for more in ("", "--draft 1 --kv-dtype fp8"))
    assert "mtp.attention" in [block["name"] for block in drafting["blocks"]]
    assert drafting["memory_gib"]["kv"] == pytest.approx(plain["memory_gib"]["kv"] / 2 * 7 / 6, rel=0.01)


@pytest.mark.parametrize("op", ["gdn_decode", "conv_decode", "attention_decode", "sample"])
def test_bench_times_a_decode_op_at_the_shapes_of_a_step(op):
    dims = {} if op == "sample" else {"drafts": 2}
    scenario = bench_scenario(op, "torch", "tiny", {}, {"seqlens": 100, "batch": 5, "dims": dims})
    calls = plan_of(make_request("tiny", mode="decode", seqlens=100, batch=5, draft=dims.get("drafts"))).calls
    assert [backend_and_shape(point.settings)[1] for point in scenario.points()] == [
        next(call.shape for call in calls if call.op == op)
    ]


def test_a_decode_op_takes_no_prefix():
    with pytest.raises(LayersimError, match="give it with --seqlens"):
        shape_of("conv_decode", (("channels", 8), ("width", 4)), (100,), 50)


def test_a_sweep_skips_the_sizes_of_one_step_in_serving(tmp_path):
    grid = "grid: {size: [{concurrency: 1k}, {seqlens: 64}, {split: 2}]}"
    (path := tmp_path / "mine.yaml").write_text(f"set: {{model: tiny, mode: serve, input: 40-60}}\n{grid}")
    runs, seqlens, split = json.loads(invoke(f"sweep {path} --dry-run --json"))
    assert (runs["reason"], runs["settings"]["concurrency"]) == (None, 1024)
    assert "use --input" in seqlens["reason"] and "give input a range" in split["reason"]


def test_tune_in_serving_saves_a_preset_that_names_the_stream(tmp_path):
    preset = tmp_path / "mine.yaml"
    assert "TTFT" in invoke(f"tune {SERVE} --concurrency 1 --output 8 -o {preset}")
    assert "serving 4 requests of 128 in and 8 out" in " ".join(preset.read_text().split())
    assert "gdn_decode:" in preset.read_text()


def test_the_shipped_serving_sweep_gives_what_run_gives(tmp_path):
    only = "--only tp=4 --only concurrency=1 --only gdn=flashinfer"
    (row,) = json.loads(invoke(f"sweep qwen35-serve --gpu h200 {only} --plot none -o {tmp_path} --json"))["rows"]
    command = "run qwen35-122b --gpu h200 --tp 4 --mode serve --concurrency 1 --backend gdn=flashinfer --json"
    served = json.loads(invoke(f"{command} --output 1024"))["serving"]
    names = "ttft_ms", "tpot_ms", "output_tokens_per_s", "max_concurrency"
    assert [row[name] for name in names] == [served[name] for name in names]


def test_bench_estimates_a_decode_op():
    rows = json.loads(invoke("bench gdn_decode --model qwen35-2b --batch 32 --backend vllm --gpu h200 --json"))["rows"]
    assert [row["status"] for row in rows] == ["ok"]
