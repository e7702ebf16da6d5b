import pytest
from typer.main import get_command
from typer.testing import CliRunner

from layersim.cli import app

COMMANDS = get_command(app).commands


def example(*command):
    last = CliRunner().invoke(app, [*command, "--help"], env={"COLUMNS": "80"}).stdout.strip().splitlines()[-1].split()
    assert last[:2] == ["Example:", "layersim"]
    return last[2:]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_an_example_that_parses(name):
    command, *arguments = example(name)
    assert command == name
    COMMANDS[name].make_context(name, arguments)


@pytest.mark.parametrize("command", ["", "run", "compare", "tune", "bench", "sweep", "calibrate", "show"])
def test_the_examples_that_need_no_file_or_gpu_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("layersim.step.target.has_driver", lambda: False)
    assert CliRunner().invoke(app, example(*command.split()), catch_exceptions=False).exit_code == 0
