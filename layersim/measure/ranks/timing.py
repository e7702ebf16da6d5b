"""Times one rank's calls and collectives while the others step with it. Runs in each rank's worker."""

import gc
import math
import time
from dataclasses import dataclass, replace

from layersim.measure import device as gpu
from layersim.measure.modes import MEASURING
from layersim.measure.profiling import Action, attach
from layersim.measure.ranks.group import Meeting, process_group
from layersim.measure.ranks.stepper import RankStepper
from layersim.measure.ranks.team import Team
from layersim.measure.step.job import Extra, Job, Measurement
from layersim.measure.step.recording import Recorded, per_step, record_once
from layersim.measure.step.stepper import Guard
from layersim.measure.step.sustained import counted_steps
from layersim.measure.step.timing import backend_notes, stepper_for, timing_of
from layersim.measure.workers.status import announce
from layersim.spec.calls import Call
from layersim.spec.request.parallelism import Rank
from layersim.spec.results.step import KernelRow, Load
from layersim.trace.attribute import IncompleteTrace
from layersim.trace.export import write_trace
from layersim.trace.timeline import Trace

RECORDINGS = 3


@dataclass(frozen=True)
class Exchanged:
    """One collective of the step, as one rank saw it."""

    call: Call
    steps_ms: tuple[float, ...]
    """In each profiled step, with the wait for the last rank to arrive."""
    kernels: tuple[KernelRow, ...]


@dataclass(frozen=True)
class RankMeasurement:
    own: Measurement
    """Its wall time includes the collectives."""
    collectives: tuple[Exchanged, ...]


def measure_rank(job: Job, unsharded: Rank, meeting: Meeting) -> RankMeasurement:
    job = replace(job.under_load(), values=replace(job.values, seed=job.values.seed + job.plan.rank.index))
    # Each rank compiles alone, so that a fault or a hang is pinned on it and no collective waits for a compiler.
    lone = stepper_for(job)
    if lone.on_gpu:
        lone.guarded_step({})
    resting_bytes = gpu.allocated_bytes(lone.device)
    guard = lone.guarded_step({})
    attach(lone.device)
    with process_group(meeting, job.card) as team:
        stepper = MEASURING[job.plan.mode.name].rank_stepper(lone, unsharded)
        announce(f"running {stepper.subject} with the other ranks")
        stepper.require_finite()
        gc.disable()
        try:
            return _measure(stepper, job, guard, resting_bytes, team)
        finally:
            gc.enable()


def _measure(stepper: RankStepper, job: Job, guard: Guard, resting_bytes: int, team: Team) -> RankMeasurement:
    pace, on_gpu, calls = job.pace, stepper.on_gpu, job.plan.calls

    def step_s(steps: int) -> float:
        announce(f"timing {stepper.subject} with the other ranks")
        # The ranks leave a meeting at different moments, and a step brings them together.
        stepper.repeat(1)
        start = time.perf_counter()
        stepper.repeat(steps)
        return (time.perf_counter() - start) / steps

    agreed_s = max(team.gather(wall_s := step_s(1), announce))
    settling = math.ceil(pace.settle_s / agreed_s) if on_gpu else 0
    if settling:
        agreed_s = max(team.gather(wall_s := step_s(settling), announce))
    # The count depends on the card's peaks, which each rank measures for itself if the card is not listed.
    repeats = max(team.gather(job.profiled_steps(agreed_s), announce))
    power_w: list[float | None] = [None]

    def lead_in() -> None:
        stepper.repeat(max(1, settling), wait=False)
        power_w[0] = gpu.power_w() if on_gpu else None

    trace, steps = _record(stepper, job, repeats, lead_in, team)
    if job.trace:
        write_trace(trace, job.trace, f"{job.plan.rank.config.name}-tp{team.size}", (team.rank, team.size))
    usual = counted_steps(job, steps)
    timings = tuple(timing_of(job, guard, usual, (position, None), job.values) for position in range(len(calls)))

    def exchanged(position: int, call: Call) -> Exchanged:
        events = [step.events[position, None] for step in steps]
        return Exchanged(call, tuple(sum(event.ms for event in each) for each in events), per_step(events))

    own = Measurement(
        calls=timings,
        rested=(),
        alternatives=(),
        unattributed=per_step([step.unattributed for step in usual]),
        load=Load(timings[0].clock_mhz, power_w[0]),
        wall_ms=wall_s * 1e3,
        activation_bytes=guard.peak_bytes - resting_bytes if on_gpu else None,
        allocated_bytes=guard.peak_bytes if on_gpu else None,
        failures=(),
        notes=tuple(backend_notes(job)),
        warnings=(),
    )
    return RankMeasurement(own, tuple(exchanged(*each) for each in enumerate(stepper.collectives, len(calls))))


def _record(stepper: RankStepper, job: Job, repeats: int, lead_in: Action, team: Team) -> tuple[Trace, list[Recorded]]:
    """No rank cuts its steps short by its own clock, and if the profiler drops events on one, all record again."""
    unlimited = replace(job, pace=replace(job.pace, profile_s=math.inf))
    for _ in range(RECORDINGS):
        announce(f"profiling {stepper.subject} with the other ranks")
        try:
            found, lost = record_once(stepper, unlimited, [Extra(job.values, {})] * repeats, lead_in, ()), ""
        except IncompleteTrace as error:
            lost = f"on rank {team.rank}, {error}"
        if not (lost := max(team.gather(lost, announce))):
            return found
    raise IncompleteTrace(lost)
