"""The pool's scheduling, with workers that run their jobs in the pool's threads. `verify` tests real ones."""

import threading
import time

import pytest

from layersim.measure.workers import pool
from layersim.measure.workers.faults import WorkerFault
from layersim.measure.workers.pool import Pool, Task, worker_count
from layersim.spec.cards import GIB


class InThread:
    def __init__(self):
        self.ran, self.stopped = [], False

    def call(self, wrapper, job, *args, timeout_s, progress):
        self.ran.append(args)
        return job(*args)

    def stop(self):
        self.stopped = True


@pytest.fixture(autouse=True)
def in_threads(monkeypatch):
    monkeypatch.setattr(pool, "Worker", InThread)


def test_a_family_stays_on_its_worker_while_families_run_side_by_side():
    both = threading.Barrier(2, timeout=10)
    tasks = [Task(lambda *_: both.wait(), (family, n), 0, family) for family in "ab" for n in range(3)]
    with Pool(80 * GIB, 10, workers=2) as workers:
        assert {task for task, _ in workers.run(tasks)} == set(tasks)
        owners = [workers.worker_of(family) for family in "ab"]
        assert [owner.ran for owner in owners] == [[(family, n) for n in range(3)] for family in "ab"]
        assert list(workers.run([Task(str, ("later",), 0, "b")]))
        assert owners[1].ran[-1] == ("later",)
        assert not any(owner.stopped for owner in owners)
    assert all(owner.stopped for owner in owners)


def test_tasks_share_the_gpu_only_while_they_fit_and_an_oversized_one_runs_alone():
    held, seen, lock = [], [], threading.Lock()

    def hold(gib):
        with lock:
            held.append(gib)
            seen.append(list(held))
        time.sleep(0.1)
        with lock:
            held.remove(gib)

    tasks = [Task(hold, (gib,), gib * GIB, family) for family, gib in enumerate([6, 6, 50, 4, 4, 1])]
    # Three workers and the caller take 1 GiB each, which leaves 10.
    with Pool(14 * GIB, 10, workers=3) as workers:
        assert len(list(workers.run(tasks))) == len(tasks)
    assert all(sum(together) <= 10 or together == [50] for together in seen), seen
    assert [50] in seen
    assert max(map(len, seen)) > 1


def test_a_fault_is_its_tasks_outcome_and_a_bug_is_raised():
    def fail(error):
        raise error

    fault = WorkerFault("crashed")
    with Pool(80 * GIB, 10, workers=1) as workers:
        tasks = [Task(fail, (fault,), 0, "a"), Task(abs, (-3,), 0, "a")]
        assert [outcome for _, outcome in workers.run(tasks)] == [fault, 3]
        with pytest.raises(KeyError):
            list(workers.run([Task(fail, (KeyError(),), 0, "a")]))


def test_a_small_gpu_still_gets_one_worker():
    assert worker_count(2 * GIB) == worker_count(7 * GIB) == 1


def test_tuning_that_is_to_be_forgotten_is_kept_from_the_worker_that_times():
    with Pool(80 * GIB, 10, workers=1) as workers:
        worker = workers.worker_of("a")
        ((_, environment),) = workers.run([Task(lambda: worker.environment, (), 0, "a", forget_tuning=True)])
        assert environment["TRITON_CACHE_AUTOTUNING"] == "0"
        assert workers.worker_of("a").environment == {}


def test_dropping_the_waiting_tasks_lets_the_running_one_finish():
    with Pool(80 * GIB, 10, workers=1) as workers:
        tasks = [Task(lambda: workers.drop_waiting() or "finished", (), 0, n) for n in range(3)]
        assert list(workers.run(tasks)) == [(tasks[0], "finished")]


def test_a_thread_of_one_run_takes_no_task_of_the_next(monkeypatch):
    take = Pool._take
    # The first run's thread is still on its way to look for more work when the second run starts.
    monkeypatch.setattr(Pool, "_take", lambda pool, worker: time.sleep(0.2) or take(pool, worker))
    deadline = time.monotonic() + 60

    def watch(status):
        assert time.monotonic() < deadline

    with Pool(8 * 2**30, 60, workers=1) as pool:
        for number in (-1, -2):
            assert [outcome for _, outcome in pool.run([Task(abs, (number,), 0, "only")], watch)] == [-number]
