"""What users have stored keeps working, and the docs show what the code gives."""

import json
import os
import re
from pathlib import Path

import pytest

import layersim
from layersim.estimate import store
from layersim.spec.models.catalog import load_model
from layersim.spec.results.sweep import Figures
from layersim.spec.scenarios.calibration_grid import load_grid
from layersim.spec.scenarios.files import load_scenario
from layersim.studies.sweep.saved_points import SavedPoints
from scripts import write_figures

ROOT = Path(__file__).parent.parent
FORMATS = ROOT / "tests" / "data" / "formats"


def test_a_preset_of_schema_1_is_used_whole():
    result = layersim.simulate("qwen35-122b", tp=4, gpu="h200", preset=FORMATS / "preset-schema-1.yaml")
    backends = {row.op: row.backend for row in result.ops}
    assert (backends["gdn"], backends["norm"], backends["state_store"]) == ("flash_qla", "flashinfer", "torch")


def test_results_keep_every_key_of_schema_1():
    then = json.loads((FORMATS / "result-schema-1.json").read_text())
    now = layersim.simulate("qwen35-2b", gpu="h100").to_dict()
    for part in (lambda r: r, lambda r: r["memory_gib"], lambda r: r["ops"][0], lambda r: r["ops"][0]["kernels"][0]):
        assert set(part(then)) <= set(part(now))


def test_a_store_file_of_a_training_step_opens_with_its_footprints():
    (point,) = store.read("cpu", FORMATS, shipped=False).points
    rows = json.loads((FORMATS / "store-train-schema-1.json").read_text())["points"][0]["samples"]
    assert {sample.series.phase for sample in point.samples} == {"forward", "backward", "optimizer"}
    assert [[s.scratch_bytes, s.saved_bytes, s.keeps] for s in point.samples] == [row[-1] for row in rows]


def test_a_sweep_resumes_from_a_point_of_schema_1(tmp_path):
    saved = SavedPoints(tmp_path, {})
    saved.save("a point", Figures())
    (path,) = tmp_path.glob("points/*.json")
    path.write_bytes((FORMATS / "point-schema-1.json").read_bytes())
    assert (saved.load("a point").ms, saved.warnings) == (0.040115, {})


def test_users_yaml_files_keep_their_meaning():
    model, robot = load_model(FORMATS / "model.yaml"), load_model(FORMATS / "robot-model.yaml")
    assert (model.hidden, model.layers, model.blocks["moe"].experts) == (128, 8, 8)
    assert (robot.prefix_tokens, robot.layers) == (3 * 256 + 48, 27 + 18 + 18)
    assert len(load_scenario(FORMATS / "scenario-schema-1.yaml").points()) == 400
    assert [workload.mode for workload in load_grid(FORMATS / "grid.yaml").workloads] == ["train"] * 10


each_page = pytest.mark.parametrize(
    "page", [*write_figures.pages(), FORMATS.parent / "README.md"], ids=lambda page: str(page.relative_to(ROOT))
)


@each_page
def test_figures_are_up_to_date(page, monkeypatch):
    monkeypatch.setenv("LAYERSIM_STORE", os.devnull)
    text = page.read_text(encoding="utf-8")
    assert text == write_figures.rewritten(text, write_figures.SLOW), "run `python -m scripts.write_figures`"


def test_every_figure_is_shown_or_linked():
    text = "".join(page.read_text(encoding="utf-8") for page in write_figures.pages())
    shown = {*re.findall(r"<!-- figure (\S+) -->", text), *re.findall(r"figures/([\w-]+)\.json", text)}
    assert {*write_figures.COMPUTED, *(path.stem for path in write_figures.FIGURES.glob("*.json"))} <= shown


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_code_names_exist():
    folders = "layersim", "scenarios", "examples", "scripts"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []
