"""Whatever state the shell leaves the process in, there is no traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from layersim.spec.io.files import shipped

ROOT = Path(__file__).parents[2]
RESULT = ROOT / "tests" / "data" / "formats" / "result-schema-1.json"
C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
INTERRUPTED_AT_IMPORT = """
import runpy, signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("layersim", run_name="__main__")
"""


def bash(line, folder=ROOT, **environment):
    script = f'set -o pipefail; layersim() {{ "{sys.executable}" -m layersim "$@"; }}; {line}'
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, cwd=folder, env=environment)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("asked", [f"report {RESULT}", "models --json", "--help"])
def test_a_full_disk_under_stdout_is_an_error(asked, unbuffered):
    done = bash(f"layersim {asked} >/dev/full", PYTHONUNBUFFERED=unbuffered)
    assert (done.returncode, done.stderr) == (2, "error: cannot write the output: No space left on device\n")


@pytest.mark.parametrize("reader", [">&-", "| true"])
@pytest.mark.parametrize("asked", [f"report {RESULT}", "models --json"])
def test_output_that_nobody_reads_is_dropped_quietly(asked, reader):
    assert bash(f"layersim {asked} {reader}").stderr == ""


@pytest.mark.parametrize("module", ["layersim.spec.errors", "layersim.spec.results.step", "pydantic", "typer"])
def test_ctrl_c_during_the_start_is_quiet(module):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_AT_IMPORT, module], capture_output=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (130, b"")


@pytest.mark.parametrize(("file", "name"), [("m.yaml", "name: Zoë"), ("Zoë.yaml", "")], ids=["key", "file"])
def test_a_name_that_the_locale_cannot_spell_is_escaped(tmp_path, file, name):
    text = (shipped("model_configs") / "qwen35-2b.yaml").read_text().replace("name: qwen35-2b", name)
    (tmp_path / file).write_text(text, encoding="utf-8")
    done = bash(f"layersim tune {file} --gpu h200 --html page.html", tmp_path, **C_LOCALE)
    assert done.returncode == 0, done.stderr
    assert r"Zo\xeb" in done.stdout
    for written in ("page.html", "Zo--tp1-fastest.yaml"):
        assert "Zoë" in (tmp_path / written).read_text(encoding="utf-8")
