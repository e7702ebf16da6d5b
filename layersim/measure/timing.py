"""Times every call of a step inside the real layers, under sustained load. Runs in a worker."""

import gc
import math
import statistics
import time
from collections.abc import Iterable, Sequence

from layersim.backends import find_backend
from layersim.measure import device as gpu
from layersim.measure import graphs
from layersim.measure.faults import WorkerFault
from layersim.measure.job import Extra, Job, Measurement, Timing
from layersim.measure.profiling import attach, require_kernels
from layersim.measure.recording import Recorded, record_steps
from layersim.measure.runners import Answer
from layersim.measure.status import announce
from layersim.measure.stepper import Guard, Stepper
from layersim.measure.training.stepper import TrainingStepper
from layersim.measure.turns import Turns
from layersim.spec.calls import Footprint
from layersim.spec.result import KernelRow, Load
from layersim.spec.training import BACKWARD
from layersim.trace.attribute import Event
from layersim.trace.export import write_trace

REPLAYS = 3
ATTEMPTS = 2
UNDERLOADED = (
    "the GPU waited for the host while the step was profiled but not before, so it ran cooler and the time may be "
    "a few percent low"
)
GAPS = 1.05
"""Elapsed over busy time, for kernels that run back to back."""


def warm(job: Job) -> tuple[str, ...]:
    """Runs a job's calls once, which fills the compile caches. Returns why shadows failed."""
    return tuple(_guard(stepper_for(job), job).failures.values())


def measure(job: Job) -> Measurement:
    with Turns(job.turns) as turns:
        turns.share()
        found = _build_and_measure(job, turns)
        if job.turns and not job.card.is_cpu:
            # Handing memory back disturbs the GPU too, so it is not left for after the turn.
            gpu.release_memory(turns.share)
    return found


def stepper_for(job: Job, turns: Turns | None = None) -> Stepper:
    return (TrainingStepper if job.plan.training else Stepper)(job, turns)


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
    shadows: dict[int, tuple[str, ...]] = {}
    for extra in job.extras:
        for position, names in extra.shadows.items():
            shadows[position] = tuple(dict.fromkeys((*shadows.get(position, ()), *names)))
    return stepper.guarded_step(shadows)


def _measure(stepper: Stepper, job: Job, guard: Guard, resting_bytes: int) -> Measurement:
    pace, plain, on_gpu = job.pace, Extra(job.values, {}), stepper.on_gpu
    rested = record_steps(stepper, job, [plain], lambda: time.sleep(pace.rest_s))[1] if pace.rest_s else []

    stepper.turns.take()
    start = time.perf_counter()
    count = stepper.loop(pace.settle_s / 2 if on_gpu else 0)
    gpu.synchronize(stepper.device)
    wall_s = (time.perf_counter() - start) / count
    repeats = max(1, min(math.ceil(pace.profile_s / wall_s), pace.most_calls // len(job.plan.calls)))
    power_w: list[float | None] = [None]

    def lead_in() -> None:
        if on_gpu and pace.settle_s:
            stepper.loop(pace.settle_s / 2)
            power_w[0] = gpu.power_w()

    extras = [
        Extra(
            e.values, {at: tuple(n for n in names if (at, n) not in guard.failures) for at, names in e.shadows.items()}
        )
        for e in job.extras
        if e.shadows
    ]
    graph_ms, underloaded = None, False
    if on_gpu and job.plan.graphed:
        replay = graphs.capture(stepper)
        graph_ms, power_w[0] = graphs.replay_ms(replay, pace.settle_s), gpu.power_w()
        trace, steps = record_steps(stepper, job, [plain, *extras], replay, (replay,) * REPLAYS)
        usual = usual_steps(steps[:REPLAYS])
    else:
        for _ in range(ATTEMPTS):
            trace, steps = record_steps(stepper, job, [plain] * repeats + extras, lead_in)
            own = steps[: len(steps) - len(extras)]
            usual = usual_steps(own)
            underloaded = on_gpu and not _back_to_back(own) and wall_s * 1e3 <= GAPS * usual[0].ms
            if extras or not underloaded:
                break
    if job.trace:
        write_trace(trace, job.trace, f"{job.plan.rank.config.name}-tp{job.plan.rank.tp}")

    def timing(some: Sequence[Recorded], answer: Answer, extra: Extra = plain) -> Timing:
        position, shadow = answer
        call = job.plan.calls[position]
        backend = find_backend(call.op, shadow or job.choice[call.block, call.op])
        kernels = per_step([step.events[answer] for step in some])
        if on_gpu and call.phase != BACKWARD:  # the forward call has proved whose nodes those are
            require_kernels(backend, (kernel.name for kernel in kernels))
        clocks = [step.clocks_mhz[answer if shadow else None] for step in some if step.clocks_mhz]
        clock_mhz = statistics.fmean(clocks) if clocks else None
        took = guard.footprints.get(answer, Footprint())
        return Timing(
            position, backend.name, extra.values, kernels, took.scratch_bytes, clock_mhz, took.saved_bytes, took.keeps
        )

    shadows, failures = [], list(guard.failures.values())
    for step, extra in zip(steps[len(steps) - len(extras) :], extras, strict=True):
        for answer in (answer for answer in step.events if answer[1]):
            try:
                shadows.append(timing([step], answer, extra))
            except WorkerFault as fault:
                failures.append(str(fault))
    calls = tuple(timing(usual, answer) for answer in usual[0].events)
    return Measurement(
        calls=calls,
        rested=tuple(timing(rested, answer) for answer in usual[0].events) if rested else (),
        shadows=tuple(shadows),
        unattributed=per_step([step.unattributed for step in usual]),
        load=Load(calls[0].clock_mhz, power_w[0]),
        wall_ms=wall_s * 1e3,
        activation_bytes=guard.peak_bytes - resting_bytes if on_gpu else None,
        allocated_bytes=guard.peak_bytes if on_gpu else None,
        failures=tuple(failures),
        notes=tuple(backend_notes(job)),
        warnings=(UNDERLOADED,) if underloaded else (),
        graph_ms=graph_ms,
    )


def _back_to_back(steps: list[Recorded]) -> list[Recorded]:
    """The steps that never waited for the host, if there are enough of them to stand for a sustained load."""
    unbroken = [step for step in steps if step.elapsed_ms <= GAPS * step.ms]
    return unbroken if 3 * len(unbroken) >= len(steps) else []


def usual_steps(steps: list[Recorded]) -> list[Recorded]:
    """The middle third by time.

    At its power limit a card holds one clock, but about once a second drops far below it for a moment, and
    whenever the host stalls it rises above it. A mean would depend on which of these the profile caught.
    """
    ranked = sorted(_back_to_back(steps) or steps, key=lambda step: step.ms)
    return ranked[len(ranked) // 3 : len(ranked) - len(ranked) // 3]


def backend_notes(job: Job) -> Iterable[str]:
    sites = {(call.op, job.choice[call.block, call.op], call.shape.dims): call.shape for call in job.plan.calls}
    found = (note(shape) for (op, name, _), shape in sites.items() if (note := find_backend(op, name).note))
    return dict.fromkeys(found)


def per_step(steps: Sequence[Iterable[Event]]) -> tuple[KernelRow, ...]:
    times: dict[str, list[float]] = {}
    for events in steps:
        for event in events:
            times.setdefault(event.name, []).append(event.ms)
    return tuple(KernelRow(name, len(each) / len(steps), sum(each) / len(steps)) for name, each in times.items())
