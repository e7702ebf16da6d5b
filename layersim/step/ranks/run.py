"""Runs one step on real ranks. The result has the slowest rank's compute, and the collectives without waiting."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from layersim.measure.ranks.group import Rendezvous, library_for
from layersim.measure.ranks.runner import EXACT_LOSS
from layersim.measure.ranks.team import Team
from layersim.measure.ranks.timing import CollectiveTiming, RankMeasurement, measure_rank
from layersim.measure.step.job import Job, Measurement
from layersim.measure.workers.worker import SHARED, Progress
from layersim.ops import OPS
from layersim.planning.modes import mode_of
from layersim.planning.plan import Plan
from layersim.spec.errors import LayersimError
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import GATHERED, shard
from layersim.spec.results.step import Ranks, Result
from layersim.step import rows
from layersim.step.fastest import chosen_setup
from layersim.step.measured import check_before_measuring, result_of
from layersim.step.setup import Setup
from layersim.step.target import card_to_measure, require_same_card
from layersim.trace.export import check_unused

LOCAL_LOSS = (
    "a fused loss covers only each rank's part of the vocabulary; the two all-reduces of a split loss are still timed"
)
NO_GRADIENT_TRAFFIC = (
    "the ranks that hold the same weights do not sum their gradients here, so that traffic is left out"
)
NO_DEEPEP = "DeepEP itself is not run; PyTorch's all-to-all moves the same rows in its place"


def check_request(request: Request, ranks: int) -> None:
    if request.gpu:
        raise LayersimError("--gpu estimates, which needs no ranks; run it without torchrun, or leave --gpu out")
    mode_of(request).check_real_ranks(request)
    if (layout := request.rank.parallelism).pp > 1:
        raise LayersimError("real stages are not run, so --pp does not go with torchrun; run this command without it")
    if layout.dp > layout.joined_replicas or layout.fsdp:
        raise LayersimError(
            f"real replicas are not run, so {'--fsdp' if layout.dp == layout.joined_replicas else '--dp'} does not go "
            "with torchrun; run `calibrate --links-only` under torchrun, and then this command without it, which "
            "estimates their traffic from your links"
        )
    if layout.gpus != ranks:
        only_tp = layout.gpus == layout.tp
        raise LayersimError(
            f"torchrun started {ranks} rank{'s' * (ranks > 1)}, and {'--tp' if only_tp else '--tp x --cp x --dp'} is "
            f"{layout.gpus}; {f'give --tp {ranks}, or ' * only_tp}start {layout.gpus} in all (--nnodes times "
            "--nproc-per-node)"
        )
    if request.inter_node_bytes_per_s:
        raise LayersimError("under torchrun the network is measured; leave --inter-node-bandwidth out")


def simulate_on_ranks(request: Request, team: Team, progress: Progress) -> Result:
    """Every rank returns the same result."""
    check_request(request, team.size)
    SHARED.start()
    card = card_to_measure(request.gpu, request.device, progress)
    require_same_card(card, team, progress)
    if card is None:
        raise LayersimError("under torchrun the ranks really run, and PyTorch finds no NVIDIA GPU; use --device cpu")
    if request.trace:
        check_unused(request.trace)
    # One rank chooses the backends, since `fastest` could choose differently on each.
    setup = team.from_leader(lambda: chosen_setup(replace(request, real_ranks=True), card, progress), progress)
    fused = (call.op for call in setup.plan.calls if OPS[call.op].communicates)
    if team.size > request.rank.parallelism.tp and (name := next(fused, None)):
        raise LayersimError(f"{name} sums over all of torchrun's ranks, so it runs only with --tp alone")
    check_before_measuring(setup, progress)
    plan = replace(setup.plan, rank=replace(setup.plan.rank, index=team.rank))
    job = Job(plan, request.values, card, setup.choice, trace=request.trace)
    rendezvous = Rendezvous(team.launch, team.new_name(), request.timeout_s)
    own = SHARED.call(
        measure_rank, job, shard(request.config), rendezvous, timeout_s=request.timeout_s, progress=progress
    )
    return setup.with_what_if(combined(setup, team.gather(own, progress)), request.what_if)


def combined(setup: Setup, found: Sequence[RankMeasurement]) -> Result:
    plan, card = setup.plan, setup.card
    compute_ms = tuple(_compute_ms(plan, own) for own, _ in found)
    slowest = compute_ms.index(max(compute_ms))
    own, collectives = found[slowest]
    costs = [_transfer(seen) for seen in zip(*(collectives for _, collectives in found), strict=True)]
    waiting_ms = sum(
        (statistics.median(seen.steps_ms) - cost.ms) * plan.repeats(seen.call)
        for seen, cost in zip(collectives, costs, strict=True)
    )
    faults = (card.why_unhealthy(each.load.clock_mhz) for each, _ in found)
    fused_loss = len(found) > 1 and any(op == "loss" and name != EXACT_LOSS for (_, op), name in setup.choice.items())
    chosen = {op: name for (_, op), name in setup.choice.items()}
    layout = plan.rank.parallelism
    cautions = [NO_GRADIENT_TRAFFIC] * (bool(setup.request.training) and layout.gpus > layout.tp)
    cautions += [NO_DEEPEP] * (layout.all2all not in (None, GATHERED))
    result = result_of(
        setup,
        replace(own, wall_ms=own.wall_ms - sum(c.ms for c in costs), notes=(*own.notes, *[LOCAL_LOSS] * fused_loss)),
        [f"rank {rank}: {fault}" for rank, fault in enumerate(faults) if fault] + cautions,
        rows.collective_rows(
            plan, [seen.call for seen in collectives], costs, lambda call: chosen.get(call.op) or library_for(card)
        ),
    )
    return replace(result, ranks=Ranks(compute_ms, slowest, float(waiting_ms)))


def _compute_ms(plan: Plan, found: Measurement) -> float:
    calls_ms = sum(timing.ms * plan.repeats(plan.calls[timing.position]) for timing in found.calls)
    return calls_ms + rows.unattributed_row(plan, found.unattributed).ms


def _transfer(by_rank: Sequence[CollectiveTiming]) -> rows.CallCost:
    """The rank that arrives last waits for nobody, so in each step the shortest time is the transfer's."""
    ms = statistics.median(map(min, zip(*(seen.steps_ms for seen in by_rank), strict=True)))
    kernels = by_rank[0].kernels
    share = ms / (sum(kernel.ms for kernel in kernels) or 1.0)
    return rows.CallCost(ms, "measured", tuple(replace(kernel, ms=kernel.ms * share) for kernel in kernels))
