import ast
import json
import os
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "layersim"
MAY_IMPORT = {
    "spec": set(),
    "kernels": set(),
    "ops": {"spec"},
    "backends": {"spec", "ops", "kernels"},
    "blocks": {"spec", "ops"},
    "trace": {"spec"},
    "report": {"spec"},
    "measure": {"spec", "ops", "blocks", "backends", "trace"},
    "estimate": {"spec", "ops", "blocks", "backends"},
    "studies": {"spec", "ops", "blocks", "backends", "trace", "measure", "estimate"},
}
FOLDERS = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}


def imports(folder):
    """Each file with each dotted name that it imports, in functions too."""
    for path in (PACKAGE / folder).rglob("*.py"):
        place = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((str(place), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(place.parent.parts))
                yield from ((str(place), f"{module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", sorted(FOLDERS - {"cli"}))
def test_a_folder_imports_only_those_below_it(folder):
    allowed = [["layersim", name] for name in (folder, *MAY_IMPORT[folder])]
    ours = [(place, name.split(".")[:2]) for place, name in imports(folder) if name.split(".")[0] == "layersim"]
    assert [(place, name) for place, name in ours if name not in allowed] == []


@pytest.mark.parametrize("folder", ["spec", "trace", "report"])
def test_a_folder_of_plain_data_needs_no_torch(folder):
    assert [place for place, name in imports(folder) if name.split(".")[0] == "torch"] == []


def test_the_wheel_holds_its_data_and_works_away_from_the_repository(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    for source, packed in [("layersim", ""), ("model_configs", "model_configs"), ("scenarios", "scenarios")]:
        files = (path for path in (ROOT / source).rglob("*") if path.suffix in (".py", ".yaml", ".csv", ".json"))
        names = [path.relative_to(ROOT / source) for path in files]
        assert names
        assert [name for name in names if not (site / "layersim" / packed / name).is_file()] == []

    def python(*args):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *args], cwd=elsewhere, env=environment, text=True)

    assert python("-c", "import layersim; print(layersim.__file__)").startswith(str(site))
    assert "qwen35-397b" in python("-m", "layersim", "models")
    assert json.loads(python("-m", "layersim", "show", "qwen35-4b", "--json"))["parameters"] == 4_205_751_296
