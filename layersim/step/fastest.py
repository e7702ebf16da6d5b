"""Every usable backend's time for each op of a step."""

from collections import Counter
from statistics import fmean

from layersim.backends import Backend, backends_for
from layersim.backends.selection import Obstacle, checked_names, named_backend, why_not
from layersim.estimate.estimator import Estimator
from layersim.measure.step.job import Job, StepSettings
from layersim.measure.workers.pool import Pool
from layersim.measure.workers.worker import Progress
from layersim.ops import OPS
from layersim.spec.calls import Call
from layersim.spec.errors import LayersimError
from layersim.spec.request.training import FORWARD
from layersim.spec.results.comparison import BackendTime, OpRanking
from layersim.spec.results.step import least_sure
from layersim.step.checks import needs_check, require_correct
from layersim.step.measured import run_job
from layersim.step.setup import Setup
from layersim.step.warming import compile_task

MARGIN = 0.02
"""A backend must win by this much to replace the one in use, which keeps noise out of a preset."""
STEPS = 2
MOST_REPEATS = 8
"""How many repeats of one call are timed in a step. A robot model makes the same call hundreds of times."""

Times = dict[tuple[str, str], BackendTime]


def rank_backends(setup: Setup, progress: Progress) -> tuple[list[OpRanking], list[str]]:
    """Ops whose backend the request names are left alone. Returns warnings too."""
    candidates = _candidates(setup, setup.obstacle)
    if setup.estimator:
        times, warnings = _estimated(setup, setup.estimator, candidates), _unmeasured(setup, candidates)
    else:
        times, warnings = _measured(setup, candidates, progress)
    ranking = []
    for op in dict.fromkeys(op for op, _ in times):
        found = sorted((time for (of, _), time in times.items() if of == op), key=lambda time: time.ms)
        current = next(name for (_, of), name in setup.choice.items() if of == op)
        current_ms = times[op, current].ms if (op, current) in times else float("inf")
        fastest = found[0].backend if found[0].ms < (1 - MARGIN) * current_ms else current
        ranking.append(OpRanking(op, current, fastest, tuple(found)))
    return ranking, warnings


def _candidates(setup: Setup, obstacle: Obstacle) -> list[Backend]:
    fixed, found = checked_names(setup.request.backends), []
    chosen = {(op, name) for (_, op), name in setup.choice.items()}
    for op in dict.fromkeys(call.op for call in setup.plan.block_calls if not named_backend(OPS[call.op], fixed)):
        shapes = {call.shape for call in setup.plan.calls if call.op == op}
        usable = [
            b
            for b in backends_for(op, with_plugins=True).values()
            if not why_not(b, shapes, setup.card, obstacle) and (not b.imitates or (op, b.name) in chosen)
        ]
        if not setup.estimator:
            usable = [backend for backend in usable if not any(map(backend.is_slow_to_profile, shapes))]
        found += usable
    return found


def _unmeasured(setup: Setup, candidates: list[Backend]) -> list[str]:
    """Warns of the backends without stored times, because one of them could be the fastest."""
    ops: dict[str, list[str]] = {}
    for backend in _candidates(setup, setup.plan.mode.why_not):
        if backend not in candidates and backend.most_profiled_tokens is None:
            ops.setdefault(backend.name, []).append(backend.op)
    return [f"left out, with no measurements on this card: {name} for {', '.join(of)}" for name, of in ops.items()]


def _estimated(setup: Setup, estimator: Estimator, candidates: list[Backend]) -> Times:
    """Estimates every candidate at the clock of the current step, which is how a measurement would time it."""
    plan, values, times = setup.plan, setup.request.values, {}
    step = setup.estimate()
    counts = Counter(call.timed_as for call in plan.calls)
    for backend in candidates:
        calls = [call for call in counts if call.op == backend.op]
        try:
            shapes = {call.shape for call in calls}
            surfaces = {phase: estimator.surface(backend, values, shapes, phase) for phase in {c.phase for c in calls}}
        except LayersimError:
            continue
        found = [estimator.call(surfaces[call.phase], call, values, step.throttle) for call in calls]
        ms = sum(each.ms * counts[call] * plan.repeats(call) for call, each in zip(calls, found, strict=True))
        times[backend.op, backend.name] = BackendTime(backend.name, ms, least_sure(each.source for each in found))
    return times


def _measured(setup: Setup, candidates: list[Backend], progress: Progress) -> tuple[Times, list[str]]:
    plan, request, warnings = setup.plan, setup.request, []
    for backend in [backend for backend in candidates if needs_check(backend)]:
        try:
            require_correct(plan, [backend], setup.card, request.timeout_s, progress)
        except LayersimError as error:
            candidates.remove(backend)
            warnings.append(f"left out: {error}")
    if not setup.card.is_cpu:
        for backend, failure in _compile(setup, candidates, progress):
            candidates.remove(backend)
            warnings.append(f"left out: {failure}")
    # Each candidate is timed on the inputs of the real call. So is the backend in use, to make the times comparable.
    counts, alternatives = Counter[Call](), {}
    for at, call in enumerate(plan.calls):
        counts[call.timed_as] += 1
        # In training, a candidate's backward pass is timed right after its forward pass.
        if counts[call.timed_as] <= MOST_REPEATS and call.phase in ("", FORWARD):
            alternatives[at] = tuple(backend.name for backend in candidates if backend.op == call.op)
    found, unkept = run_job(setup, progress, (StepSettings(request.values, alternatives),) * STEPS)
    each: dict[tuple[str, str], dict[Call, list[float]]] = {}
    for timing in found.alternatives:
        call = plan.calls[timing.position]
        each.setdefault((call.op, timing.backend), {}).setdefault(call, []).append(timing.ms)
    times = {
        (op, name): BackendTime(
            name, sum(fmean(ms) * counts[call] * plan.repeats(call) for call, ms in by_call.items()), "measured"
        )
        for (op, name), by_call in each.items()
        if len(by_call) == sum(call.op == op for call in counts)
    }
    return times, [*warnings, *unkept, *(f"left out: {failure}" for failure in dict.fromkeys(found.failures))]


def _compile(setup: Setup, candidates: list[Backend], progress: Progress) -> list[tuple[Backend, LayersimError]]:
    """Compiles the slow kernels side by side, and returns those that fail."""
    job, tasks = Job(setup.plan, setup.request.values, setup.card, setup.choice), {}
    for backend in candidates:
        if backend.slow_compile:
            call = next(call for call in setup.plan.calls if call.op == backend.op)
            tasks[compile_task(job, call.block, backend, backend.name)] = backend
    with Pool(setup.card.memory_bytes, setup.request.timeout_s) as pool:
        outcomes = list(pool.run(list(tasks), progress))
    return [(tasks[task], outcome) for task, outcome in outcomes if isinstance(outcome, LayersimError)]
