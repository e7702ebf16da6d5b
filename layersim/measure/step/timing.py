"""Times every call of a step inside the real layers, under sustained load. Runs in a worker."""

import gc
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from layersim.backends import find_backend
from layersim.measure import device as gpu
from layersim.measure.modes import MEASURING
from layersim.measure.profiling import attach, require_kernels
from layersim.measure.step.job import Extra, Job, Measurement, Timing
from layersim.measure.step.recording import Recorded, per_step, record_steps
from layersim.measure.step.runners import Answer
from layersim.measure.step.stepper import Guard, Stepper
from layersim.measure.step.sustained import profile_steps
from layersim.measure.workers.faults import WorkerFault
from layersim.measure.workers.gpu_sharing import OTHER_PROCESSES, Turns
from layersim.measure.workers.status import announce
from layersim.spec.calls import Footprint
from layersim.spec.request.training import BACKWARD
from layersim.spec.request.values import Values
from layersim.spec.results.step import Load
from layersim.trace.export import write_trace


def warm(job: Job) -> tuple[str, ...]:
    """Runs a job's calls once, which fills the compile caches. Returns why alternatives failed."""
    return tuple(_guard(stepper_for(job), job).failures.values())


def measure(job: Job) -> Measurement:
    # Workers that take turns share the GPU on purpose.
    others = nullcontext(False) if job.turns or job.card.is_cpu else OTHER_PROCESSES.measuring()
    with others as shared, Turns(job.turns) as turns:
        turns.share()
        found = _build_and_measure(job, turns)
        if job.turns and not job.card.is_cpu:
            # Handing memory back disturbs the GPU too, so it is not left for after the turn.
            gpu.release_memory(turns.share)
    return replace(found, shared_gpu=shared)


def stepper_for(job: Job, turns: Turns | None = None) -> Stepper:
    return MEASURING[job.plan.mode.name].stepper(job, turns)


def _build_and_measure(job: Job, turns: Turns) -> Measurement:
    stepper = stepper_for(job, turns)
    if job.turns:
        attach(stepper.device)
    if not job.pace.warmed and stepper.on_gpu:
        _guard(stepper, job)
    resting_bytes = gpu.allocated_bytes(stepper.device)
    guard = _guard(stepper, job)
    chosen = sorted({f"{op}={name}" for (_, op), name in job.choice.items() if name != "torch"})
    announce(f"timing {stepper.subject} with {', '.join(chosen) or 'torch'}")
    # A collection pauses the host for long enough to let the GPU cool.
    gc.disable()
    try:
        return _measure(stepper, job, guard, resting_bytes)
    finally:
        gc.enable()


def _guard(stepper: Stepper, job: Job) -> Guard:
    alternatives: dict[int, tuple[str, ...]] = {}
    for extra in job.extras:
        for position, names in extra.alternatives.items():
            alternatives[position] = tuple(dict.fromkeys((*alternatives.get(position, ()), *names)))
    return stepper.guarded_step(alternatives)


def _measure(stepper: Stepper, job: Job, guard: Guard, resting_bytes: int) -> Measurement:
    pace, plain, on_gpu = job.pace, Extra(job.values, {}), stepper.on_gpu
    rested = record_steps(stepper, job, [plain], lambda: time.sleep(pace.rest_s))[1] if pace.rest_s else []

    stepper.turns.take()
    start = time.perf_counter()
    count = stepper.loop(pace.settle_s / 2 if on_gpu else 0)
    gpu.synchronize(stepper.device)
    wall_s = (time.perf_counter() - start) / count
    extras = [
        Extra(
            e.values,
            {at: tuple(n for n in names if (at, n) not in guard.failures) for at, names in e.alternatives.items()},
        )
        for e in job.extras
        if e.alternatives
    ]
    profiled = profile_steps(stepper, job, extras, wall_s)
    usual = profiled.steps
    if job.trace:
        write_trace(profiled.trace, job.trace, f"{job.plan.rank.config.name}-tp{job.plan.rank.parallelism.tp}")

    def timing(some: Sequence[Recorded], answer: Answer, extra: Extra = plain) -> Timing:
        return timing_of(job, guard, some, answer, extra.values)

    alternatives, failures = [], list(guard.failures.values())
    for step, extra in zip(profiled.extras, extras, strict=True):
        for answer in (answer for answer in step.events if answer[1]):
            try:
                alternatives.append(timing([step], answer, extra))
            except WorkerFault as fault:
                failures.append(str(fault))
    calls = tuple(timing(usual, answer) for answer in usual[0].events)
    return Measurement(
        calls=calls,
        rested=tuple(timing(rested, answer) for answer in usual[0].events) if rested else (),
        alternatives=tuple(alternatives),
        unattributed=per_step([step.unattributed for step in usual]),
        load=Load(calls[0].clock_mhz, profiled.power_w),
        wall_ms=wall_s * 1e3,
        activation_bytes=guard.peak_bytes - resting_bytes if on_gpu else None,
        allocated_bytes=guard.peak_bytes if on_gpu else None,
        failures=tuple(failures),
        notes=(*backend_notes(job), *profiled.notes),
        warnings=profiled.warnings,
        graph_ms=profiled.graph_ms,
        period_ms=profiled.period_s * 1e3,
        usual_clock_mhz=statistics.median(step.clocks_mhz[None] for step in usual) if profiled.long_run else None,
    )


def timing_of(job: Job, guard: Guard, steps: Sequence[Recorded], answer: Answer, values: Values) -> Timing:
    """The mean over `steps`."""
    position, alternative = answer
    call = job.plan.calls[position]
    backend = find_backend(call.op, alternative or job.choice[call.block, call.op])
    kernels = per_step([step.events[answer] for step in steps])
    if not job.card.is_cpu and call.phase != BACKWARD:  # the forward call has proved whose nodes those are
        require_kernels(backend, (kernel.name for kernel in kernels))
    clocks = [step.clocks_mhz[answer if alternative else None] for step in steps if step.clocks_mhz]
    clock_mhz = statistics.fmean(clocks) if clocks else None
    took = guard.footprints.get(answer, Footprint())
    return Timing(position, backend.name, values, kernels, took.scratch_bytes, clock_mhz, took.saved_bytes, took.keeps)


def backend_notes(job: Job) -> Iterable[str]:
    sites = {(call.op, job.choice[call.block, call.op], call.shape.dims): call.shape for call in job.plan.calls}
    found = (note(shape) for (op, name, _), shape in sites.items() if (note := find_backend(op, name).note))
    return dict.fromkeys(found)
