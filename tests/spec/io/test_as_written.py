"""What holds for every kind of file that users write."""

import re
import sys

import pytest

import layersim
from layersim import LayersimError
from layersim.spec.io.files import shipped
from layersim.spec.models.catalog import load_model, model_names
from layersim.spec.request.options import make_request
from layersim.spec.request.presets import load_preset
from layersim.spec.scenarios.calibration_grid import load_grid
from layersim.spec.scenarios.files import load_scenario
from tests.spec.io.test_files import BOMB

LOADERS = [load_model, load_preset, load_scenario, load_grid]


@pytest.fixture
def write(tmp_path):
    def written(text):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return tmp_path / "mine.yaml"

    return written


def source(model):
    return (shipped("model_configs") / f"{model}.yaml").read_text()


def from_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize("model", model_names())
def test_every_shipped_model_reads_the_same_in_capitals_from_windows(write, model):
    typed = re.sub(r"(?m): (\d+)$", lambda size: f": {int(size[1]):,}", source(model)).upper()
    free_text = {"name", "description"}
    loaded = load_model(write(from_windows(typed)))
    assert loaded.model_dump(exclude=free_text) == load_model(model).model_dump(exclude=free_text)


def test_a_preset_in_capitals_from_windows_reads_the_same(write):
    text = (shipped("spec") / "request" / "preset_files" / "vllm.yaml").read_text()
    assert load_preset(write(from_windows(text.upper()))).backends == load_preset("vllm").backends


def test_a_scenario_as_people_write_it_gets_the_time_of_the_clean_request(write, tmp_path):
    text = "Set: {Model: Qwen/Qwen3.5-122B-A10B, TP: 4, Mode: Prefill, GPU: H200}\nGrid:\n  Backends.GDN: Flash-QLA\n"
    scenario = write(from_windows(text + "  SeqLens:\n  - 8k\n  - 8,192\n"))
    clean = layersim.simulate("qwen35-122b", tp=4, gpu="h200", backends={"gdn": "flash_qla"})
    assert [row.ms for row in layersim.sweep(scenario, out=tmp_path, plot="none").rows] == [clean.total_ms] * 2


@pytest.mark.parametrize(("model", "key"), [("pi0", "patches"), ("pi0", "steps"), ("mamba2-2.7b", "state_dim")])
@pytest.mark.parametrize("size", ["0", "-1", ".nan", "1e30"])
def test_a_senseless_size_in_a_robot_or_mamba_config_is_refused(write, model, key, size):
    with pytest.raises(LayersimError, match=rf"mine\.yaml: .*{key}: "):
        load_model(write(re.sub(rf"{key}: \d+", f"{key}: {size}", source(model))))


def test_a_step_that_would_take_minutes_to_list_is_refused(write):
    make_request("qwen35-122b", seqlens="16m", chunk=4096)
    with pytest.raises(LayersimError, match=r"393,216 blocks, and the limit is 65,536; use fewer --layers"):
        make_request("qwen35-122b", seqlens="16m", chunk=4096, layers="all")
    deep = source("pi0").replace("layers: 18", "layers: 256").replace("[attention, mlp]", "[attention, mlp, mlp]")
    with pytest.raises(LayersimError, match="use fewer --steps"):
        make_request(write(deep), steps=100)


@pytest.mark.parametrize("load", LOADERS)
def test_an_alias_bomb_is_refused(write, load):
    with pytest.raises(LayersimError, match="aliases expand to more than"):
        load(write(BOMB))


@pytest.mark.parametrize(
    ("load", "text"),
    [
        *((load, "description: !!python/name:own_kernel.scan") for load in LOADERS),
        (load_model, source("tiny").replace("type: gdn", "type: 'own_kernel:scan'")),
        (load_preset, "backends: {gdn: 'own_kernel:scan'}"),
        (load_scenario, "grid: {model: tiny, backends: [{gdn: 'own_kernel:scan'}]}"),
        (load_scenario, "set: {Backend: 'own_kernel:scan'}\ngrid: {op: gdn}"),
        (load_grid, "models: tiny\nworkloads: [{seqlens: 8, Backends: {gdn: 'own_kernel:scan'}}]"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_no_file_imports_code(write, tmp_path, monkeypatch, load, text):
    (tmp_path / "own_kernel.py").write_text("scan = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LayersimError, match=r"own_kernel|never imports"):
        load(write(text))
    assert "own_kernel" not in sys.modules


@pytest.mark.parametrize(("choice", "hint"), [("gnd: fla", "gdn"), ("ssd: mamba_sm", "mamba_ssm")])
def test_a_misspelt_name_in_a_preset_is_traced_to_it(write, choice, hint):
    with pytest.raises(LayersimError, match=rf"preset mine: backends\.{choice[:3]}: .*did you mean {hint}"):
        layersim.simulate("qwen35-2b", gpu="h200", preset=write(f"backends: {{{choice}}}"))
