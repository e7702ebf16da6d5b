"""Times one rank's calls and collectives while the other ranks run the same steps. Runs in each rank's worker."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from layersim.measure.modes import MEASURING
from layersim.measure.op.checking import check, trial_shapes
from layersim.measure.profiling import Action, attach, gc_paused, mean_kernels
from layersim.measure.ranks.group import Rendezvous, members, process_group
from layersim.measure.ranks.team import Team
from layersim.measure.step.job import Job, Measurement, StepSettings, Timing
from layersim.measure.step.recording import RecordedStep, record_once
from layersim.measure.step.runners import CheckingRunner
from layersim.measure.step.stepper import Stepper
from layersim.measure.step.sustained import counted_steps
from layersim.measure.step.timing import check_step, measurement_of, stepper_for
from layersim.measure.tensors import require_finite
from layersim.measure.workers.status import announce
from layersim.ops import OPS
from layersim.spec.calls import Call, Shape
from layersim.spec.errors import LayersimError
from layersim.spec.request.parallelism import Rank
from layersim.spec.results.step import KernelRow
from layersim.trace.attribute import IncompleteTrace
from layersim.trace.export import write_trace
from layersim.trace.timeline import Trace

RECORDINGS = 3


@dataclass(frozen=True)
class CollectiveTiming:
    """One collective of the step, as one rank saw it."""

    call: Call
    steps_ms: tuple[float, ...]
    """Its time in each profiled step, including the wait for the last rank to arrive."""
    kernels: tuple[KernelRow, ...]


RankMeasurement = tuple[Measurement, list[CollectiveTiming]]
"""The measurement's wall time includes the collectives."""


def measure_rank(job: Job, unsharded: Rank, rendezvous: Rendezvous) -> RankMeasurement:
    job = replace(job.under_load(), values=replace(job.values, seed=job.values.seed + job.plan.rank.index))
    # Each rank compiles alone, so that a fault or a hang is blamed on it and no collective waits for a compiler.
    stepper = stepper_for(job)
    checked = check_step(stepper, warm_up=True)
    attach(stepper.device)
    with process_group(rendezvous, job.card) as team:
        _check_communicating(job)
        _join_ranks(stepper, unsharded)
        announce(f"running {stepper.subject} with the other ranks")
        require_finite(stepper.outputs(), stepper.subject)
        return _measure(stepper, job, checked, team)


def _check_communicating(job: Job) -> None:
    """Checks the backends of fused ops such as `all_reduce+norm`. Every rank must call this at the same time."""
    calls = (call for call in job.plan.calls if OPS[call.op].communicates)
    for op, name, dims in dict.fromkeys((call.op, job.choice[call.block, call.op], call.shape.dims) for call in calls):
        verdict = check(op, name, trial_shapes(OPS[op], Shape(dims, 0)), job.card)
        if verdict.status != "passed":
            raise LayersimError(f"{op} backend {name} does not match the reference: {verdict.reason}")


def _join_ranks(stepper: Stepper, unsharded: Rank) -> None:
    """Makes a single-GPU stepper one rank of the whole model. Every rank must call this at the same time."""
    model: Any = stepper.model
    plan = stepper.job.plan
    # Each rank drew its own weights, but all must route alike, so the weights that are not split come from rank 0.
    whole = plan.mode.build(replace(model.context, rank=unsharded, device=torch.device("meta")), plan.layers)
    shapes = {name: weight.shape for name, weight in whole.named_parameters()}
    for name, weight in model.named_parameters():
        if weight.shape == shapes[name]:
            dist.broadcast(weight.detach(), 0)
    model.words = range(whole.context.config.vocab)
    stepper.passes = model.prepare(plan.seqlens, plan.chunk)
    for ids, _ in stepper.passes:
        dist.broadcast(ids, plan.rank.index - plan.rank.tp_index, members(plan.rank.parallelism.tp))
    runner = MEASURING[plan.mode.name].rank_runner
    runner.install_hooks(model)
    stepper.wrap_runner = partial(runner, model=model)


@gc_paused()
def _measure(stepper: Stepper, job: Job, checked: CheckingRunner, team: Team) -> RankMeasurement:
    """Every loop runs a number of steps and not a time, because a rank that took one more would wait for ever."""

    def step_s(steps: int) -> float:
        announce(f"timing {stepper.subject} with the other ranks")
        stepper.wall_s()  # the ranks leave a gather at different moments, and one step brings them together
        return stepper.wall_s(least_steps=steps)

    agreed_s = max(team.gather(wall_s := step_s(1), announce))
    settling = math.ceil(job.pace.settle_s / agreed_s) if stepper.on_gpu else 0
    if settling:
        agreed_s = max(team.gather(wall_s := step_s(settling), announce))
    # The count depends on the card's peaks, which each rank measures for itself if the card is not listed.
    repeats = max(team.gather(job.profiled_steps(agreed_s), announce))
    trace, steps = _record(stepper, job, repeats, lambda: stepper.bring_under_load(0, None, max(1, settling)), team)
    if job.trace:
        write_trace(trace, job.trace, f"{job.plan.rank.config.name}-tp{team.size}", (team.rank, team.size))
    # A fused op that communicates also waits for the other ranks, so it is timed as a collective.
    fused = {position: call for position, call in enumerate(job.plan.calls) if OPS[call.op].communicates}
    collectives = []
    for position, call in (*fused.items(), *enumerate(steps[-1].collectives, len(job.plan.calls))):
        events = [step.events[position, None] for step in steps]
        steps_ms = tuple(sum(event.ms for event in each) for each in events)
        collectives.append(CollectiveTiming(call, steps_ms, mean_kernels(events)))
    found = measurement_of(stepper, checked, counted_steps(job, steps), wall_s)
    calls = tuple(_launches_only(timing) if timing.position in fused else timing for timing in found.calls)
    return replace(found, calls=calls), collectives


def _launches_only(timing: Timing) -> Timing:
    return replace(timing, kernels=tuple(replace(kernel, ms=0.0) for kernel in timing.kernels))


def _record(stepper: Stepper, job: Job, repeats: int, lead_in: Action, team: Team) -> tuple[Trace, list[RecordedStep]]:
    """No rank cuts its steps short by its own clock, and if the profiler drops events on one, all record again."""
    unlimited = replace(job, pace=replace(job.pace, profile_s=math.inf))
    for _ in range(RECORDINGS):
        announce(f"profiling {stepper.subject} with the other ranks")
        try:
            found, lost = record_once(stepper, unlimited, [StepSettings(job.values)] * repeats, lead_in, ()), ""
        except IncompleteTrace as error:
            lost = f"on rank {team.rank}, {error}"
        if not (lost := max(team.gather(lost, announce))):
            return found
    raise IncompleteTrace(lost)
