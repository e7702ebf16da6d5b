"""Estimates or measures what each op of a step would take with each of its backends."""

from collections import Counter
from functools import partial
from statistics import fmean

from layersim.backends import Backend, backends_for
from layersim.backends.selection import Obstacle, checked_names, named_backend, why_not
from layersim.measure.step.job import Job, StepSettings
from layersim.measure.workers.pool import Pool
from layersim.measure.workers.worker import Progress
from layersim.ops import OPS
from layersim.spec.calls import Call
from layersim.spec.errors import LayersimError
from layersim.spec.results.comparison import BackendTime
from layersim.spec.results.step import least_sure
from layersim.step.checks import needs_check, require_correct
from layersim.step.measured import run_job
from layersim.step.setup import Setup
from layersim.step.warming import compile_task

CLOSE, CLOSE_IF_UNSURE = 1.1, 1.5
"""A backend is worth timing if its estimate is within this factor of the best one's."""
NOTABLE_SHARE = 0.002
"""A backend that could shorten the step by less than this share is not timed."""
NOTABLE_IF_SLOW = 0.01
"""The same limit for a backend that takes minutes to compile."""
STEPS = 2
MOST_REPEATS = 8
"""How many repeats of one call are timed in a step. A robot model makes the same call hundreds of times."""

Times = dict[tuple[str, str], BackendTime]


def candidates(setup: Setup, obstacle: Obstacle) -> list[Backend]:
    fixed, found = checked_names(setup.request.backends), []
    chosen = {(op, name) for (_, op), name in setup.choice.items()}
    ops = (OPS[call.op] for call in setup.plan.swappable_calls.values())
    for op in dict.fromkeys(each.name for each in ops if not (each.bookkeeping or named_backend(each, fixed))):
        shapes = {call.shape for call in setup.plan.calls if call.op == op}
        for backend in backends_for(op, with_plugins=True).values():
            unasked = backend.imitates and (op, backend.name) not in chosen
            too_slow = not setup.estimator and any(map(backend.is_slow_to_profile, shapes))
            if not (why_not(backend, shapes, setup.card, setup.plan.mode.obstacle(obstacle)) or unasked or too_slow):
                found.append(backend)
    return found


def unmeasured_warnings(setup: Setup, fused: list[Backend]) -> list[str]:
    """Names the `fused` kernels and the other backends without stored times, as one of them could be the fastest.

    An op's reference is not named, since it stands little chance against a kernel.
    """
    ops, stored = dict[str, list[str]](), _stored(setup)
    for backend in (*candidates(setup, lambda backend: None), *fused):
        if backend not in stored and backend.name != "torch" and backend.most_profiled_tokens is None:
            ops.setdefault(backend.name, []).append(backend.op)
    named = "; ".join(f"{name} for {', '.join(of)}" for name, of in ops.items())
    return [f"left out, with no measurements on this card: {named}"] if ops else []


def _stored(setup: Setup) -> list[Backend]:
    assert setup.estimator
    return candidates(setup, partial(setup.estimator.why_not, values=setup.request.values))


def estimated(setup: Setup, backends: list[Backend] | None = None) -> Times:
    """Estimates the `backends`, or else all, at the clock of the current step, as a measurement would time them."""
    plan, values, estimator, times = setup.plan, setup.request.values, setup.estimator, {}
    assert estimator
    throttle, counts = setup.estimate().throttle, Counter(call.timed_as for call in plan.calls)
    for backend in _stored(setup) if backends is None else backends:
        try:
            surfaces = estimator.surfaces({call: backend for call in counts if call.op == backend.op}, values)
        except LayersimError:
            continue
        if found := {call: estimator.call(surface, call, values, throttle) for call, surface in surfaces.items()}:
            ms = sum(each.ms * counts[call] * plan.repeats(call) for call, each in found.items())
            source = least_sure(each.source for each in found.values())
            times[backend.op, backend.name] = BackendTime(backend.name, ms, source)
    return times


def close_calls(backends: list[Backend], estimates: Times) -> list[Backend]:
    """The backends that could be their op's fastest, for the ops that have several.

    A backend with no estimate counts too, except `torch` when another backend of its op has an estimate.
    """
    best: dict[str, BackendTime] = {}
    for (op, _), time in sorted(estimates.items(), key=lambda item: item[1].ms):
        best.setdefault(op, time)
    step_ms = sum(time.ms for time in best.values())

    def could_win(backend: Backend) -> bool:
        if not (own := estimates.get((backend.op, backend.name))):
            return backend.name != "torch" or backend.op not in best
        leader = best[backend.op]
        factor = CLOSE_IF_UNSURE if "extrapolated" in (own.source, leader.source) else CLOSE
        share = NOTABLE_IF_SLOW if backend.slow_compile else NOTABLE_SHARE
        return own is leader or factor * leader.ms - own.ms > share * step_ms

    kept = list(filter(could_win, backends))
    rivals = Counter(backend.op for backend in kept)
    return [backend for backend in kept if rivals[backend.op] > 1]


def measured(setup: Setup, backends: list[Backend], progress: Progress) -> tuple[Times, list[str]]:
    plan, request, failures = setup.plan, setup.request, dict[Backend, LayersimError]()
    for backend in filter(needs_check, backends):
        try:
            require_correct(plan, [backend], setup.card, request.timeout_s, progress)
        except LayersimError as error:
            failures[backend] = error
    slow = [backend for backend in backends if backend.slow_compile and backend not in failures]
    if len(slow) > 1 and not setup.card.is_cpu:
        failures |= _compile(setup, slow, progress)
    # Each candidate is timed on the inputs of the real call. So is the backend in use, to make the times comparable.
    # In training, a candidate's backward pass is timed right after its forward pass.
    counts, seen, alternatives = Counter(call.timed_as for call in plan.calls), Counter[Call](), {}
    for at, call in plan.swappable_calls.items():
        seen[call] += 1
        if seen[call] <= MOST_REPEATS:
            alternatives[at] = tuple(b.name for b in backends if b.op == call.op and b not in failures)
    warnings = [f"left out: {error}" for error in failures.values()]
    found, job_warnings = run_job(setup, progress, (StepSettings(request.values, alternatives),) * STEPS)
    each: dict[tuple[str, str], dict[Call, list[float]]] = {}
    for timing in found.alternatives:
        call = plan.calls[timing.position]
        each.setdefault((call.op, timing.backend), {}).setdefault(call, []).append(timing.ms)
    times = {}
    for (op, name), by_call in each.items():
        if len(by_call) == sum(call.op == op for call in counts):
            ms = sum(fmean(times_ms) * counts[call] * plan.repeats(call) for call, times_ms in by_call.items())
            times[op, name] = BackendTime(name, ms, "measured")
    return times, [*warnings, *job_warnings, *(f"left out: {failure}" for failure in dict.fromkeys(found.failures))]


def _compile(setup: Setup, backends: list[Backend], progress: Progress) -> dict[Backend, LayersimError]:
    """Compiles the backends in parallel, and returns the errors of those that fail."""
    job = Job(setup.plan, setup.request.values, setup.card, setup.choice)
    blocks = {call.op: call.block for call in reversed(setup.plan.calls)}
    tasks = {compile_task(job, blocks[backend.op], backend, backend.name): backend for backend in backends}
    with Pool(setup.card.memory_bytes, setup.request.timeout_s) as pool:
        return {tasks[task]: out for task, out in pool.run(list(tasks), progress) if isinstance(out, LayersimError)}
