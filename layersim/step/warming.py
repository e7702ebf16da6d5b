"""Smaller jobs that compile the same kernels as a full one, for running many at once."""

from collections.abc import Hashable
from dataclasses import replace

from layersim.backends import Backend, find_backend
from layersim.measure.step.job import Extra, Job
from layersim.measure.step.timing import warm
from layersim.measure.workers.pool import Task
from layersim.ops.base import FP32
from layersim.planning.plan import Plan, make_plan
from layersim.spec.cards import GIB
from layersim.spec.models.config import ExpertsSpec, ModelConfig
from layersim.spec.request.parallelism import Rank

SMALL_VOCAB, NARROW_EXPERTS = 1024, 64


def gpu_bytes(plan: Plan) -> int:
    """Generous, for the copies that alternatives work on and for the references' fp32 temporaries."""
    built = plan.built
    if plan.training:
        # An eager loss holds the logits three times in fp32.
        logits = max(call.shape.tokens * call.shape["vocab"] for call in plan.calls if call.op == "loss")
        return plan.resident_bytes + built.weight_bytes + 3 * max(plan.live_bytes) + 3 * FP32 * logits + GIB
    return built.weight_bytes + 2 * (built.state_bytes + built.kv_bytes) + 3 * max(plan.live_bytes) + GIB


def lightest(plan: Plan, rank: Rank | None = None) -> Plan:
    """The same calls from one layer of each kind."""
    if plan.graphed:
        return plan
    return make_plan(
        rank or plan.rank, tuple(dict.fromkeys(plan.layers)), plan.seqlens, plan.chunk, plan.precision, plan.training
    )


def _slim(plan: Plan) -> Rank:
    """In training, the logits and the experts would leave room for few workers, and little is compiled for them."""
    if not plan.training or not isinstance(config := plan.rank.config, ModelConfig):
        return plan.rank
    blocks = {
        name: spec.model_copy(update={"width": NARROW_EXPERTS}) if isinstance(spec, ExpertsSpec) else spec
        for name, spec in config.blocks.items()
    }
    return replace(plan.rank, config=config.model_copy(update={"vocab": SMALL_VOCAB, "blocks": blocks}))


def warm_task(job: Job, family: Hashable) -> Task:
    """All of a job's calls on fewer layers, except those whose tuning must wait until the GPU is idle."""
    plan, calls = lightest(job.plan, _slim(job.plan)), job.plan.calls
    places = {call: position for position, call in enumerate(plan.calls)}

    def may_tune(op: str, name: str) -> bool:
        return not find_backend(op, name).tunes_alone

    def lighter(extra: Extra) -> Extra:
        kept = (
            (at, tuple(name for name in names if may_tune(calls[at].op, name)))
            for at, names in extra.alternatives.items()
        )
        return Extra(extra.values, {places[calls[at]]: names for at, names in kept if calls[at] in places})

    choice = {(block, op): name if may_tune(op, name) else "torch" for (block, op), name in job.choice.items()}
    # With fewer layers, a norm can feed another kind of block.
    choice = {
        (call.block, call.op): next(name for (_, op), name in choice.items() if op == call.op) for call in plan.calls
    } | choice
    lighter_job = replace(job, plan=plan, choice=choice, extras=tuple(map(lighter, job.extras)))
    return Task(warm, (lighter_job,), gpu_bytes(plan), family)


def compile_task(job: Job, block: str, backend: Backend, family: Hashable) -> Task:
    """One block with `backend`, and the references for all else."""
    plan = make_plan(_slim(job.plan), ((block,),), job.plan.seqlens, job.plan.chunk, training=job.plan.training)
    choice = {(call.block, call.op): backend.name if call.op == backend.op else "torch" for call in plan.calls}
    return Task(warm, (Job(plan, job.values, job.card, choice),), gpu_bytes(plan), family, backend.tunes_alone)
