"""Many workers on one GPU, for work that is mostly compiling or that holds a `GpuLock` while it is timed."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from layersim.measure.workers.worker import Progress, Worker, quiet
from layersim.spec.cards import CPU, GIB
from layersim.spec.errors import LayersimError

CONTEXT_BYTES = GIB
"""GPU memory that an idle worker holds."""
HOST_BYTES = 4 * GIB
MOST_WORKERS = 16
NO_TUNING_CACHE = {"TRITON_CACHE_AUTOTUNING": "0", "FLA_CACHE_RESULTS": "0"}


@dataclass(frozen=True, eq=False)
class Task:
    job: Callable[..., Any]
    args: tuple[Any, ...]
    gpu_bytes: int
    family: Hashable
    """Tasks of one family go to one worker, which keeps in memory what they compile."""
    forget_tuning: bool = False
    """Whether to keep the compiled kernels but not the autotuner's choice among them, in memory or on disk."""


def worker_count(gpu_bytes: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, MOST_WORKERS, CPU.memory_bytes // HOST_BYTES, gpu_bytes // (4 * CONTEXT_BYTES)))


def _briefly_tuned(job: Callable[..., Any], *args: Any) -> Any:
    """Triton times each candidate for 125 ms. With every worker tuning, that would make the GPU the bottleneck."""
    try:
        from triton import testing
    except ImportError:
        return job(*args)
    if not isinstance(testing.do_bench, partial):
        testing.do_bench = partial(testing.do_bench, warmup=3, rep=15)
    return job(*args)


class Pool:
    """The workers stay until the `with` block ends, so that what they have compiled can then be timed."""

    def __init__(self, gpu_bytes: int, timeout_s: float, workers: int | None = None) -> None:
        self._workers = [Worker() for _ in range(workers or worker_count(gpu_bytes))]
        self.room_bytes = gpu_bytes - (len(self._workers) + 1) * CONTEXT_BYTES
        self._timeout_s = timeout_s
        self._owners: dict[Hashable, Worker] = {}
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._waiting: list[Task] = []
        self._running: set[Task] = set()
        self._dropped = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.interrupt()
        for worker in self._workers:
            worker.stop()

    def worker_of(self, family: Hashable) -> Worker:
        worker = self._owners.get(family, self._workers[0])
        worker.environment = {}
        return worker

    def run(
        self, tasks: Sequence[Task], progress: Progress = quiet, doing: str = "compiling"
    ) -> Iterator[tuple[Task, Any]]:
        """Yields each task, roughly in order, with its result or its LayersimError."""
        # A thread of the last run that is still looking for work would take one of these, and report it to nobody.
        self.interrupt()
        self._waiting, self._dropped = list(tasks), 0
        self._stopping.clear()
        finished: SimpleQueue[tuple[Task, Any]] = SimpleQueue()
        self._threads = [threading.Thread(target=self._work, args=(w, finished), daemon=True) for w in self._workers]
        for thread in self._threads:
            thread.start()
        done = 0
        while done + self._dropped < len(tasks):
            progress(f"{doing} in up to {len(self._workers)} processes: {done} of {len(tasks)} done")
            try:
                task, outcome = finished.get(timeout=1)
            except Empty:
                continue
            if isinstance(outcome, Exception) and not isinstance(outcome, LayersimError):
                raise outcome
            done += 1
            yield task, outcome

    def drop_waiting(self) -> None:
        """`run` then ends once the running tasks have finished."""
        with self._changed:
            self._dropped += len(self._waiting)
            self._waiting.clear()
            self._changed.notify_all()

    def interrupt(self) -> None:
        """Drops the waiting tasks and ends the workers that are in the middle of one."""
        self._stopping.set()
        self.drop_waiting()
        for thread in self._threads:
            thread.join()

    def _take(self, worker: Worker) -> Task | None:
        with self._changed:
            while True:
                own = [task for task in self._waiting if self._owners.get(task.family) is worker]
                if not (open_tasks := own or [task for task in self._waiting if task.family not in self._owners]):
                    return None
                free_bytes = self.room_bytes - sum(task.gpu_bytes for task in self._running)
                if task := next((t for t in open_tasks if not self._running or t.gpu_bytes <= free_bytes), None):
                    self._waiting.remove(task)
                    self._running.add(task)
                    self._owners[task.family] = worker
                    return task
                self._changed.wait()

    def _watch(self, status: str) -> None:
        if self._stopping.is_set():
            raise InterruptedError

    def _work(self, worker: Worker, finished: SimpleQueue[tuple[Task, Any]]) -> None:
        while task := self._take(worker):
            worker.environment = NO_TUNING_CACHE if task.forget_tuning else {}
            try:
                outcome = worker.call(
                    _briefly_tuned, task.job, *task.args, timeout_s=self._timeout_s, progress=self._watch
                )
            except Exception as error:
                outcome = error
            with self._changed:
                self._running.remove(task)
                self._changed.notify_all()
            finished.put((task, outcome))
