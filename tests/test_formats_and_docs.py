"""What users have stored keeps working, and the docs show what the code gives."""

import json
import re
from pathlib import Path

import pytest

import layersim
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
