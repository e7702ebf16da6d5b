"""Fills the store for the local card: compiles in parallel, then times one point at a time."""

import os
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from layersim.backends import find_backend
from layersim.backends.selection import not_installed
from layersim.estimate.records import MeasuredStep
from layersim.estimate.store import read, save, user_folder
from layersim.measure.ranks.team import Team, current
from layersim.measure.step.job import Job
from layersim.measure.step.timing import measure
from layersim.measure.workers.pool import Pool, Task, worker_count
from layersim.measure.workers.worker import Progress, quiet
from layersim.spec.cards import CARDS, Card
from layersim.spec.errors import LayersimError, unknown
from layersim.spec.io.folders import check_writable
from layersim.spec.request.options import DEFAULT_TIMEOUT_S, ModelSource, check_mode_name, positive
from layersim.spec.results.calibration import Calibration
from layersim.spec.scenarios.calibration_grid import load_grid
from layersim.step.cards import DEFAULT_GPU
from layersim.step.store_points import point_of, subject_of
from layersim.step.target import local_gpu, require_idle, require_same_card
from layersim.step.warming import compile_task, warm_task
from layersim.studies.calibrate.link_table import calibrate_links
from layersim.studies.calibrate.points import PlannedPoint, fit_budget, plan_points, stored_keys
from layersim.studies.calibrate.scope import scope

SLOW_POINTS = 3
"""The run stops after this many points in a row at too low a clock. A healthy card can dip that low in one point."""


def calibrate(
    models: Iterable[ModelSource] = (),
    *,
    tp: Iterable[int] = (),
    dtypes: Iterable[str] = (),
    mode: str = "prefill",
    grid: str | os.PathLike[str] | None = None,
    budget_minutes: float | None = None,
    store: str | os.PathLike[str] | None = None,
    ignore_shipped: bool = False,
    dry_run: bool = False,
    gpu: str | None = None,
    links_only: bool = False,
    timeout: float | None = None,
    progress: Progress = quiet,
    on_plan: Callable[[Calibration], None] | None = None,
) -> Calibration:
    """Measures what the store lacks for today's code and libraries. Each point is saved as it ends.

    Under torchrun the ranks share the points, after measuring the links between them.
    """
    team = current()
    if links_only and (team.size == 1 or dry_run):
        raise LayersimError(
            "--links-only times collectives between real ranks; run it under torchrun with 2 or more, without --dry-run"
        )
    started, chosen = time.monotonic(), load_grid(grid, check_mode_name(mode))
    budget_s = None if budget_minutes is None else 60 * positive(budget_minutes, "--budget")
    timeout_s = positive(DEFAULT_TIMEOUT_S if timeout is None else timeout, "--timeout")
    chosen, ranks = scope(chosen, list(models), list(tp), list(dtypes))
    card = _card(gpu, dry_run, team, progress)
    folder, links = Path(store).expanduser() if store else user_folder(), None
    if team.size > 1 and not dry_run:
        check_writable(folder)
        require_idle(card, progress)
        links = str(calibrate_links(card, team, folder, timeout_s, progress))
    if links_only:
        return Calibration(card.key, str(folder), (), 0, 0, 0.0, 0.0, links=links)
    contents = read(card.key, folder, shipped=not ignore_shipped)
    known = stored_keys(point for point in contents.points if not card.why_unhealthy(point.clock_mhz))
    progress("choosing the points")
    workers = team.workers_per_rank(worker_count(card.memory_bytes))
    with Pool(card.memory_bytes, timeout_s, workers) as pool:
        # Rank 0's store decides, since nodes need not share one.
        points, warnings = team.from_leader(
            lambda: plan_points(chosen, ranks, card, known, pool.room_bytes, not_installed), progress
        )
        count, compile_s, timing_s = team.from_leader(
            lambda: fit_budget(points, budget_s, workers, team.size), progress
        )
        plan = Calibration(
            gpu=card.key,
            store=str(folder),
            planned=tuple(subject_of(point.job) for point in points[:count]),
            samples=sum(len(point.new) for point in points[:count]),
            beyond_budget=len(points) - count,
            compile_s=compile_s,
            timing_s=timing_s,
            warnings=(*contents.warnings, *warnings),
            links=links,
        )
        if on_plan:
            on_plan(plan)
        if dry_run or not points:
            return plan
        check_writable(folder)
        require_idle(card, progress)
        deadline = started + (budget_s or float("inf"))
        own = _share(points[:count], team)
        ordered = _compile(own, pool, deadline - timing_s, progress)
        # Another rank's compilers would slow this one's launches.
        team.gather(None, progress)
        _tune(own, pool, timeout_s, progress)
        team.gather(None, progress)
        measured, failures = _time(ordered, pool, folder, deadline, progress)
    shares = team.gather((team.launch.node, measured, failures), progress)
    if team.launch.local_rank == 0:
        for point in (point for node, theirs, _ in shares if node != team.launch.node for point in theirs):
            _save(card, point, folder, len(measured))
    failures = [failure for _, _, theirs in shares for failure in theirs]
    return replace(plan, measured=sum(len(theirs) for _, theirs, _ in shares), failures=tuple(failures))


def _share(points: Sequence[PlannedPoint], team: Team) -> list[PlannedPoint]:
    """This rank's share of the points. It spans few models, and keeps the most useful points first."""
    places = team.share(sorted(range(len(points)), key=lambda at: points[at].job.plan.rank.subject))
    return [points[at] for at in sorted(places)]


def _card(gpu: str | None, dry_run: bool, team: Team, progress: Progress) -> Card:
    if gpu and not dry_run:
        raise LayersimError("calibrate measures the local GPU; --gpu only goes with --dry-run")
    if gpu:
        if gpu.lower() not in CARDS:
            raise unknown("--gpu", gpu, CARDS)
        return CARDS[gpu.lower()]
    require_same_card(card := local_gpu(progress), team, progress)
    if not (card or dry_run):
        raise LayersimError("calibrate measures on an NVIDIA GPU, and there is none here; --dry-run shows its plan")
    return card or CARDS[DEFAULT_GPU]


def _compile(points: Sequence[PlannedPoint], pool: Pool, deadline: float, progress: Progress) -> list[PlannedPoint]:
    """Returns the points, first those that were compiled in time. A failure is reported when its point is timed."""
    slow = [task for point in points for task in _slow_tasks(point.job)]
    hosts = {task.args[0].plan.rank.subject for task in slow}
    tasks = [warm_task(point.job, point.job.plan.rank.subject) for point in points]
    reached = set()
    # The models that carry the slow kernels go last, when those are in the caches on disk.
    for task, _ in pool.run([*slow, *sorted(tasks, key=lambda task: task.family in hosts)], progress):
        reached.add(task)
        if time.monotonic() > deadline:
            pool.drop_waiting()
    return [point for _, point in sorted(zip(tasks, points, strict=True), key=lambda pair: pair[0] not in reached)]


def _slow_tasks(job: Job) -> Iterator[Task]:
    """Alternative backends and backward passes that take minutes to compile get a worker of their own."""
    calls, backward = job.plan.calls, job.plan.mode.phases[1:]
    wanted = {(calls[at], name) for e in job.extra_steps for at, names in e.alternatives.items() for name in names}
    wanted |= {(call, job.choice[call.block, call.op]) for call in calls if call.phase in backward}
    for block, op, name, dims in sorted({(c.block, c.op, name, c.shape.dims) for c, name in wanted}):
        if (backend := find_backend(op, name)).slow_compile:
            # Some tuning is shared between head counts that differ only in their key heads.
            yield compile_task(job, block, backend, (op, name, dict(dims).get("value_heads", dims)))


def _tune(points: Sequence[PlannedPoint], pool: Pool, timeout_s: float, progress: Progress) -> None:
    """Tunes, one at a time, the kernels that other processes would upset. Workers then read the choice from disk."""
    tasks: dict[Hashable, Task] = {}
    for task in (task for point in points for task in _slow_tasks(point.job) if task.forget_tuning):
        # Only a family's first task has had every candidate compiled; the others compiled just the winner.
        tasks.setdefault(task.family, task)
    for number, task in enumerate(tasks.values(), 1):
        progress(f"tuning on an idle GPU: {number} of {len(tasks)}")
        with suppress(LayersimError):  # reported when the point is timed
            pool.worker_of(points[0].job.plan.rank.subject).call(task.job, *task.args, timeout_s=timeout_s)


def _time(
    points: Sequence[PlannedPoint], pool: Pool, folder: Path, deadline: float, progress: Progress
) -> tuple[list[MeasuredStep], list[str]]:
    measured, failures, slow_in_a_row = list[MeasuredStep](), list[str](), 0
    with tempfile.NamedTemporaryFile(prefix="layersim-lock-") as lock:
        jobs = [(replace(point.job, lock_file=Path(lock.name)), point.gpu_bytes) for point in points]
        tasks = [Task(measure, (job,), gpu_bytes, job.plan.rank.subject) for job, gpu_bytes in jobs]
        for task, found in pool.run(tasks, progress, "timing by turns"):
            (job,) = task.args
            if time.monotonic() > deadline:
                pool.drop_waiting()
            if isinstance(found, LayersimError):
                failures.append(f"{subject_of(job)}: {found}")
                continue
            fault = job.card.why_unhealthy(found.load.clock_mhz)
            slow_in_a_row = slow_in_a_row + 1 if fault else 0
            if slow_in_a_row == SLOW_POINTS:
                raise LayersimError(f"{fault}. {len(measured)} earlier points are in {folder}, and may be slow too")
            if fault:
                failures.append(f"{subject_of(job)}: {fault}")
                continue
            _save(job.card, point := point_of(job, found, {}), folder, len(measured))
            failures += found.failures
            measured.append(point)
    return measured, failures


def _save(card: Card, point: MeasuredStep, folder: Path, earlier: int) -> None:
    try:
        save(card, [point], folder)
    except OSError as error:
        raise LayersimError(f"cannot write to {folder}: {error.strerror}; {earlier} points are saved") from None
