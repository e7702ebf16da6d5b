"""Smaller jobs that compile the same kernels as a full one, for running many at once."""

from dataclasses import replace

from layersim.backends import Backend
from layersim.blocks.plan import Plan, make_plan
from layersim.measure.job import Extra, Job
from layersim.spec.cards import GIB


def gpu_bytes(plan: Plan) -> int:
    """Generous, for the copies that shadows work on and for the references' fp32 temporaries."""
    built = plan.built
    return built.weight_bytes + 2 * (built.state_bytes + built.kv_bytes) + 3 * max(plan.live_bytes) + GIB


def lightest(plan: Plan) -> Plan:
    """The same calls from one layer of each kind."""
    return make_plan(plan.rank, tuple(dict.fromkeys(plan.layers)), plan.seqlens, plan.chunk)


def on_fewer_layers(job: Job) -> Job:
    plan = lightest(job.plan)
    places = {call: position for position, call in enumerate(plan.calls)}
    extras = (Extra(e.values, {places[job.plan.calls[at]]: n for at, n in e.shadows.items()}) for e in job.extras)
    return replace(job, plan=plan, extras=tuple(extras))


def one_block(job: Job, block: str, backend: Backend) -> Job:
    """One block with `backend`, and the references for all else."""
    plan = make_plan(job.plan.rank, ((block,),), job.plan.seqlens, job.plan.chunk)
    choice = {(call.block, call.op): backend.name if call.op == backend.op else "torch" for call in plan.calls}
    return Job(plan, job.values, job.card, choice)
