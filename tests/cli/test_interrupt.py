"""Ctrl-C as a terminal sends it: to the command's process group, which its workers are not in."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.measure.workers.test_faults import alive

ROOT = Path(__file__).parents[2]
# It logs every status. The CPU stands in for the GPU that `calibrate` asks for.
COMMAND_LINE = """
import dataclasses, signal
from layersim.cli import main, output
from layersim.spec.cards import CPU
from layersim.step import target
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
output.LOG_EVERY_S = 0
target.local_gpu = lambda progress: dataclasses.replace(CPU, generation=1, peak_flops=1e11, peak_bytes=1e10)
target.require_idle = lambda card, progress: None
main()
"""
FILES = {
    "scenario.yaml": "set: {op: swiglu, backend: torch, dims.width: 64}\ngrid: {seqlens: [32, 33, 34, 35, 36, 37]}",
    "grid.yaml": "models: [tiny]\ntp: [1, 2]\npreset: torch\nworkloads: [{seqlens: 32}, {seqlens: 2x40}]",
}


def children(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    return [int(child) for child, parent in map(str.split, table.splitlines()) if int(parent) == pid]


@pytest.mark.parametrize(
    ("command", "busy"),
    [
        ("run tiny --seqlens 20 --device cpu", "backend torch"),
        ("compare tiny --seqlens 20 --tp 1,2 --device cpu", "backend torch"),
        ("sweep scenario.yaml --device cpu", "compiling"),
        ("calibrate --grid grid.yaml --store store", "compiling"),
    ],
    ids=lambda value: value.split()[0],
)
def test_ctrl_c_ends_the_command_quietly_and_leaves_no_worker(tmp_path, command, busy):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND_LINE, *command.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            workers = next(found for line in process.stderr if busy in line and (found := children(process.pid)))
            os.killpg(process.pid, signal.SIGINT)
            last_words = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in last_words
    assert list(filter(alive, workers)) == []
