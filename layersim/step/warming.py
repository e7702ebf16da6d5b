"""Smaller jobs that compile the same kernels as a full one, so that many can run at once."""

from collections.abc import Hashable
from dataclasses import replace

from layersim.backends import Backend, find_backend
from layersim.measure.step.job import Job, StepSettings
from layersim.measure.step.timing import warm
from layersim.measure.workers.pool import Task
from layersim.spec.models.precision import BF16_PRECISION


def warm_task(job: Job, family: Hashable) -> Task:
    """Makes a job's calls on fewer layers, but leaves out the backends that must be tuned on an idle GPU."""
    mode, calls = job.plan.mode, job.plan.calls
    plan = job.plan.changed(rank=mode.rank_for_compiling(job.plan.rank), layers=mode.fewest_layers(job.plan))
    places = {call: position for position, call in enumerate(plan.calls)}

    def may_tune(op: str, name: str) -> bool:
        return not find_backend(op, name).tunes_alone

    def lighter(extra: StepSettings) -> StepSettings:
        kept = ((calls[at], names) for at, names in extra.alternatives.items() if calls[at] in places)
        moved = {places[call]: tuple(name for name in names if may_tune(call.op, name)) for call, names in kept}
        return StepSettings(extra.values, moved)

    choice = {(block, op): name if may_tune(op, name) else "torch" for (block, op), name in job.choice.items()}
    # With fewer layers, a norm can feed another kind of block.
    choice = {
        (call.block, call.op): next(name for (_, op), name in choice.items() if op == call.op) for call in plan.calls
    } | choice
    lighter_job = replace(job, plan=plan, choice=choice, extra_steps=tuple(map(lighter, job.extra_steps)))
    return Task(warm, (lighter_job,), mode.ample_bytes(plan), family)


def compile_task(job: Job, block: str, backend: Backend, family: Hashable) -> Task:
    """Compiles `backend` in a single block, and runs the references for all other ops."""
    mode = job.plan.mode
    plan = job.plan.changed(rank=mode.rank_for_compiling(job.plan.rank), layers=((block,),), precision=BF16_PRECISION)
    choice = {(call.block, call.op): backend.name if call.op == backend.op else "torch" for call in plan.calls}
    return Task(warm, (Job(plan, job.values, job.card, choice),), mode.ample_bytes(plan), family, backend.tunes_alone)
