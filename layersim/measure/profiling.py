"""Recording a trace without letting the GPU fall idle, and proving from it which kernels ran."""

import json
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from layersim.backends import Backend
from layersim.measure.device import synchronize
from layersim.measure.workers.faults import WorkerFault
from layersim.spec.errors import listing
from layersim.trace.attribute import IncompleteTrace

T = TypeVar("T")
Action = Callable[[], object]


def record(device: torch.device, lead_in: Action, work: Action, when_idle: Action = lambda: None) -> dict[str, Any]:
    """Attaching the profiler stalls the host, so `lead_in` runs after that, unrecorded, to restore the load."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with tempfile.TemporaryDirectory(prefix="layersim-") as folder:
        path = Path(folder) / "trace.json"
        with profile(activities=activities, schedule=schedule(wait=0, warmup=1, active=1, repeat=1)) as profiler:
            lead_in()
            profiler.step()
            work()
            synchronize(device)
            when_idle()
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_bytes().decode(errors="replace"))


@cache
def attach(device: torch.device) -> None:
    """The profiler's first start in a process takes a second or more."""
    record(device, lambda: None, lambda: None)


def require_kernels(backend: Backend, launched: Iterable[str]) -> None:
    names = list(dict.fromkeys(launched))
    if backend.kernels and not any(part in name for part in backend.kernels for name in names):
        seen = ", ".join(name[:80] for name in names[:6]) or "nothing"
        raise WorkerFault(
            f"{backend.op} backend {backend.name} did not run its own kernel ({listing(backend.kernels)}); "
            f"it launched {seen}"
        )


def until_complete(attempt: Callable[[], T]) -> T:
    """The profiler now and then drops events, so a recording gets three tries."""
    for _ in range(2):
        with suppress(IncompleteTrace):
            return attempt()
    return attempt()
