"""Records a profiler trace without letting the GPU fall idle, and reads from it which kernels ran."""

import gc
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from layersim.backends import Backend
from layersim.measure.device import synchronize
from layersim.measure.workers.faults import WorkerFault
from layersim.spec.errors import listing
from layersim.spec.results.step import KernelRow
from layersim.trace.attribute import Event, IncompleteTrace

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


@contextmanager
def gc_paused() -> Iterator[None]:
    """A collection stalls the host for long enough to cool the GPU, and one that frees a graph ends a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def mean_kernels(runs: Sequence[Iterable[Event]]) -> tuple[KernelRow, ...]:
    """Each kernel's launches and time, averaged over several runs of the same work."""
    times: dict[str, list[float]] = {}
    for event in chain(*runs):
        times.setdefault(event.name, []).append(event.ms)
    return tuple(KernelRow(name, len(ms) / len(runs), sum(ms) / len(runs)) for name, ms in times.items())


@cache
def attach(device: torch.device) -> None:
    """Starts the profiler once in advance, because its first start in a process takes a second or more."""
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
