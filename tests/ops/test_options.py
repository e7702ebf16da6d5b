"""One op serves the calls that differ by an option, and files that hold the old op names still open."""

import json
from pathlib import Path

import pytest

import layersim
from layersim.backends.selection import CannotRun, select
from layersim.estimate import store_format
from layersim.measure.op.inputs import shape_of
from layersim.ops import OPS, find_op
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import CARDS
from layersim.spec.errors import LayersimError
from layersim.spec.merged_ops import MERGED
from layersim.spec.request.presets import load_preset
from layersim.spec.scenarios.calibration_grid import load_grid
from layersim.spec.scenarios.files import load_scenario
from tests.ops.compare import sampler

STORE = Path(__file__).parents[1] / "data" / "formats" / "store-train-schema-1.json"
CONV = {"channels": 24, "width": 4}
HEADS = {"key_heads": 2, "value_heads": 4, "key_dim": 8, "value_dim": 12}
OLD_CALLS = [
    ("conv_bias", CONV, None),
    ("fresh_conv", CONV | {"bias": 0}, 4),
    ("fresh_conv", CONV | {"bias": 1}, 4),
    ("fresh_shift", {"hidden": 24}, 2),
    ("linear_bias", {"inputs": 24, "outputs": 40}, 3),
    ("lookup", {"hidden": 24, "vocab": 50}, 2),
    ("sigmoid_norm", {"heads": 4, "dim": 12}, 4),
    ("gdn_l2", HEADS, 7),
]
"""Each with its sizes, and the position that its first result had in a training step."""


def plain_conv(x, weight, cache, batch):
    return OPS["conv"].reference(x, weight, cache, batch)


def prefill_conv(x, weight, cache, batch):
    return plain_conv(x, weight, cache[:], batch)


def written(tmp_path, text):
    (tmp_path / "old.yaml").write_text(text)
    return tmp_path / "old.yaml"


def chosen(preset, overrides=None, **options):
    call = Call("gdn", "conv", Shape.of(8, (8,), **CONV, **options))
    return select([call], CARDS["h200"], preset, overrides or {}, lambda backend: None)


@pytest.mark.parametrize(("name", "dims", "result_at"), OLD_CALLS)
def test_an_old_sample_is_read_as_the_call_that_a_model_makes_now(name, dims, result_at):
    data = json.loads(STORE.read_text())
    row = data["points"][0]["samples"][0]
    data["series"][row[0]][0], data["dims"][row[1]], row[-1][2] = name, dims, 1 | 1 << (result_at or 0)
    data["points"] = [data["points"][0] | {"samples": [row]}]
    (sample,) = store_format.loads(json.dumps(data))[1][0].samples
    op = OPS[sample.series.op]
    args = op.sample(Shape(sample.shape.dims, 5, (5,)), sampler())
    assert op.shape(*args).dims == sample.shape.dims
    assert op.case(sample.shape) == (MERGED[name].option,)
    assert result_at is None or sample.keeps == 1 | 1 << len(args)


@pytest.mark.parametrize("name", MERGED)
def test_an_old_name_is_refused_with_the_op_to_use(name):
    with pytest.raises(LayersimError, match=f"there is no op {name}; use {MERGED[name].op}, "):
        find_op(name)


def test_an_old_preset_keeps_a_backend_for_each_kind_of_conv(tmp_path):
    preset = load_preset(written(tmp_path, "backends: {conv: triton, conv_bias: vllm, fresh_conv: fla}"))
    cases = {}, {"bias": 1}, {"no_cache": 1}, {"bias": 1, "no_cache": 1}
    assert [chosen(preset, **case).choice["gdn", "conv"] for case in cases] == ["triton", "vllm", "fla", "fla"]


def test_a_backend_without_the_option_gives_way_in_a_preset_and_fails_when_named(tmp_path):
    preset = load_preset(written(tmp_path, "backends: {conv: triton}"))
    assert "In its place: conv=torch" in chosen(preset, bias=1).warnings[0]
    with pytest.raises(CannotRun, match="does not support conv's option bias; --backend conv= can be vllm"):
        chosen(preset, {"conv": "triton"}, bias=1)


def test_a_misspelt_option_in_a_preset_is_refused(tmp_path):
    with pytest.raises(LayersimError, match=r"conv option 'bais'.*bias"):
        chosen(load_preset(written(tmp_path, "backends: {conv(bais): fla}")))


def test_old_scenarios_and_grids_open(tmp_path):
    ops = "set: {backend: fla, dims: {channels: 24, width: 4}}\ngrid: {op: [conv_bias, conv]}"
    old, plain = (point.settings for point in load_scenario(written(tmp_path, ops)).points())
    assert old == plain | {"dims.bias": 1}
    models = "set: {model: tiny, mode: train}\ngrid: {backends: [{fresh_conv: fla, conv: torch}]}"
    assert load_scenario(written(tmp_path, models)).points()[0].backend == "fla"
    grid = "models: tiny\nmost_tokens: {lookup: {torch: 1}}\nworkloads: [{seqlens: 8, backends: {conv_bias: fla}}]"
    found = load_grid(written(tmp_path, grid))
    assert (list(found.most_tokens), found.workloads[0].backends) == (["embedding"], {"conv": "fla"})


def test_an_option_given_at_its_default_is_left_out_of_the_shape():
    assert shape_of("conv", tuple((CONV | {"bias": 0}).items()), (8,)) == Shape.of(8, (8,), **CONV)


@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_one_conv_of_a_user_serves_both_modes(mode):
    mine = "tests.ops.test_options:plain_conv"
    result = layersim.simulate("tiny", device="cpu", mode=mode, seqlens=32, backends={"conv": mine})
    assert {row.backend for row in result.ops if row.op == "conv"} == {mine}


@pytest.mark.parametrize(
    ("function", "options", "option"),
    [("plain_conv", {"mixer": "ssd"}, "bias"), ("prefill_conv", {"mode": "train"}, "no_cache")],
)
def test_an_option_that_a_users_function_cannot_take_is_named(function, options, option):
    (verdict,) = layersim.verify(
        "tiny", device="cpu", backends={"conv": f"tests.ops.test_options:{function}"}, **options
    )
    assert verdict.status == "failed"
    assert f"cannot take conv's option {option} " in verdict.reason
