"""Smaller jobs that compile the same kernels as a full one, for running many at once."""

from collections.abc import Hashable
from dataclasses import replace

from layersim.backends import Backend, find_backend
from layersim.measure.step.job import Job, StepSettings
from layersim.measure.step.timing import warm
from layersim.measure.workers.pool import Task
from layersim.spec.models.precision import BF16_PRECISION


def warm_task(job: Job, family: Hashable) -> Task:
    """All of a job's calls on fewer layers, except those whose tuning must wait until the GPU is idle."""
    plan, calls = job.plan.mode.for_compiling(job.plan), job.plan.calls
    places = {call: position for position, call in enumerate(plan.calls)}

    def may_tune(op: str, name: str) -> bool:
        return not find_backend(op, name).tunes_alone

    def lighter(extra: StepSettings) -> StepSettings:
        kept = (
            (at, tuple(name for name in names if may_tune(calls[at].op, name)))
            for at, names in extra.alternatives.items()
        )
        return StepSettings(extra.values, {places[calls[at]]: names for at, names in kept if calls[at] in places})

    choice = {(block, op): name if may_tune(op, name) else "torch" for (block, op), name in job.choice.items()}
    # With fewer layers, a norm can feed another kind of block.
    choice = {
        (call.block, call.op): next(name for (_, op), name in choice.items() if op == call.op) for call in plan.calls
    } | choice
    lighter_job = replace(job, plan=plan, choice=choice, extra_steps=tuple(map(lighter, job.extra_steps)))
    return Task(warm, (lighter_job,), plan.mode.ample_bytes(plan), family)


def compile_task(job: Job, block: str, backend: Backend, family: Hashable) -> Task:
    """One block with `backend`, and the references for all else."""
    plan = job.plan.mode.for_compiling(replace(job.plan, layers=((block,),), precision=BF16_PRECISION))
    choice = {(call.block, call.op): backend.name if call.op == backend.op else "torch" for call in plan.calls}
    return Task(
        warm, (Job(plan, job.values, job.card, choice),), plan.mode.ample_bytes(plan), family, backend.tunes_alone
    )
