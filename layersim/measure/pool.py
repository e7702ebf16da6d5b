"""Many workers on one GPU, for work that is mostly compiling and is not timed."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from layersim.measure.worker import Progress, Worker, quiet
from layersim.spec.cards import CPU
from layersim.spec.errors import LayersimError

CONTEXT_BYTES = 2**30
"""GPU memory that an idle worker holds."""
HOST_BYTES = 4 * 2**30


@dataclass(frozen=True, eq=False)
class Task:
    job: Callable[..., Any]
    args: tuple[Any, ...]
    gpu_bytes: int = 0
    family: Hashable = None
    """Tasks of one family share imports or compiled code, so a worker prefers to stay within it."""


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, 16, CPU.memory_bytes // HOST_BYTES))


def run_all(
    tasks: Sequence[Task],
    gpu_bytes: int,
    timeout_s: float,
    workers: int | None = None,
    progress: Progress = quiet,
) -> Iterator[tuple[Task, Any]]:
    """Yields each task, roughly in order, with its result or its LayersimError."""
    count = min(workers or worker_count(), len(tasks), max(1, gpu_bytes // (4 * CONTEXT_BYTES)))
    room_bytes = gpu_bytes * 0.9 - count * CONTEXT_BYTES
    waiting, running = list(tasks), set[Task]()
    changed, stopping = threading.Condition(), threading.Event()
    finished: SimpleQueue[tuple[Task, Any]] = SimpleQueue()

    def take(family: Hashable) -> Task | None:
        with changed:
            while waiting:
                free_bytes = room_bytes - sum(task.gpu_bytes for task in running)
                if fitting := [task for task in waiting if not running or task.gpu_bytes <= free_bytes]:
                    task = next((task for task in fitting[: 2 * count] if task.family == family), fitting[0])
                    waiting.remove(task)
                    running.add(task)
                    return task
                changed.wait()
            return None

    def watch(status: str) -> None:
        if stopping.is_set():
            raise InterruptedError

    def work() -> None:
        worker, family = Worker(), None
        while task := take(family):
            try:
                outcome = worker.call(task.job, *task.args, timeout_s=timeout_s, progress=watch)
            except Exception as error:
                outcome = error
            family = task.family
            with changed:
                running.remove(task)
                changed.notify_all()
            finished.put((task, outcome))
        worker.stop()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        for done in range(len(tasks)):
            progress(f"compiling in {count} processes: {done} of {len(tasks)} done")
            task, outcome = finished.get()
            if isinstance(outcome, Exception) and not isinstance(outcome, LayersimError):
                raise outcome
            yield task, outcome
    finally:
        stopping.set()
        with changed:
            waiting.clear()
            changed.notify_all()
        for thread in threads:
            thread.join()
