"""What a user sees when a kernel misbehaves. A crash costs a new worker, so the cases are few."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import layersim
from layersim.measure.step.job import Job, Pace
from layersim.measure.workers.faults import explain
from layersim.measure.workers.worker import SHARED

ROOT = Path(__file__).parents[3]
OPTIONS = {"seqlens": 20, "device": "cpu"}
PLUGIN = """
from layersim.ops import OPS

def swiglu(gate_up):
    return OPS["swiglu"].reference(gate_up) * {factor}
"""
PARENT = """
import signal, sys
from layersim.measure.workers.worker import SHARED
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
SHARED.call(exec, sys.argv[1])
"""
HANGING_JOB = """
import os, pathlib, subprocess, time
compiler = subprocess.Popen(["sleep", "120"])
pathlib.Path({path!r}).write_text(f"{{os.getpid()}} {{compiler.pid}}\\n")
time.sleep(120)
"""
FAILING_JOB = """
import sys, torch, weakref
from layersim.measure.workers.faults import WorkerFault

def job(weights):
    sys.failed_weights = weakref.ref(weights)
    raise WorkerFault("not finite")

job(torch.zeros(8))
"""


@pytest.fixture(autouse=True)
def one_profiled_step(monkeypatch):
    monkeypatch.setattr("layersim.step.measured.Job", partial(Job, pace=Pace(profile_s=0)))


def failure(kernel, **options):
    with pytest.raises(layersim.LayersimError) as caught:
        layersim.simulate("tiny", backends={"swiglu": f"tests.kernels_under_test:{kernel}"}, **OPTIONS, **options)
    assert f"swiglu backend tests.kernels_under_test:{kernel} at tokens=20 width=64" in str(caught.value)
    return str(caught.value)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("exhausts_memory", ["out of memory while", "--chunk"]),
        ("fails_to_compile", ["RuntimeError", "kernels_under_test.py:", "ptxas fatal: too many registers"]),
        ("overflows", ["not finite"]),
    ],
)
def test_an_exception_is_explained_and_the_same_worker_does_the_next_run(kernel, words):
    pid = SHARED.call(os.getpid)
    message = failure(kernel)
    assert all(word in message for word in words), message
    assert layersim.simulate("tiny", **OPTIONS).compute_ms > 0
    assert SHARED.call(os.getpid) == pid


@pytest.mark.parametrize(
    ("kernel", "options", "cause"),
    [("hangs", {"timeout": 3}, "no answer within 3 s"), ("segfaults", {}, "killed by SIGSEGV")],
)
def test_a_hang_or_a_crash_is_explained_and_a_new_worker_does_the_next_run(kernel, options, cause):
    pid = SHARED.call(os.getpid)
    assert cause in failure(kernel, **options)
    assert not alive(pid)
    assert layersim.simulate("tiny", **OPTIONS).compute_ms > 0


def test_a_failed_job_leaves_no_tensors_in_the_worker():
    with pytest.raises(layersim.LayersimError, match="not finite"):
        SHARED.call(exec, FAILING_JOB, {})
    assert SHARED.call(eval, "__import__('sys').failed_weights() is None")


def test_a_plugin_that_was_edited_is_imported_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source, backends = tmp_path / "edited_kernel.py", {"swiglu": "edited_kernel:swiglu"}
    source.write_text(PLUGIN.format(factor=1))
    assert "edited_kernel:swiglu" in {
        row.backend for row in layersim.simulate("tiny", backends=backends, **OPTIONS).ops
    }
    source.write_text(PLUGIN.format(factor=1.5))
    with pytest.raises(layersim.LayersimError, match="does not match the reference"):
        layersim.simulate("tiny", backends=backends, **OPTIONS)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda ending: ending.name)
def test_neither_a_busy_worker_nor_its_compiler_outlives_the_parent(ending, tmp_path):
    path, pids = tmp_path / "pids", []
    parent = subprocess.Popen([sys.executable, "-c", PARENT, HANGING_JOB.format(path=str(path))], cwd=ROOT)
    try:
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"), 90)
        pids = [int(pid) for pid in path.read_text().split()]
        assert all(map(alive, pids))
        parent.send_signal(ending)
        parent.wait(20)
        wait_until(lambda: not any(map(alive, pids)), 20)
    finally:
        parent.kill()
        parent.wait()
        for pid in filter(alive, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "text", ["an illegal memory access was encountered", "operation not supported on global/shared address space"]
)
def test_cudas_words_for_a_bad_address_are_recognised(text):
    assert str(explain(RuntimeError(f"CUDA error: {text}"))).startswith("illegal memory access while")
