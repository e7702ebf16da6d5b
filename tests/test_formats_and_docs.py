"""What users have stored keeps working, and the docs show what the code gives."""

import json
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
from scripts import flashqla_worth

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


def test_the_flashqla_tables_are_those_of_the_shipped_data():
    assert (ROOT / "docs" / "flashqla.md").read_text().endswith(flashqla_worth.tables())


def test_the_readmes_reports_are_real(shell):
    reports = re.findall(r"```\n\$ layersim (.*?)\n(.*?)(?:\.\.\.\n)?```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len(reports) == 2
    for command, shown in reports:
        assert shown in shell(*command.split(), "--gpu", "h200").stdout


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
