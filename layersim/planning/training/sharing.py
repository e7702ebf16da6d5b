"""What the ranks that hold the same weights exchange in a training step."""

from collections.abc import Iterator
from typing import NamedTuple

from layersim.planning.plan import Plan
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.training import BACKWARD, FORWARD

Messages = dict[str, tuple[int, int]]
"""For each block name, a number of messages and their total bytes."""


class WeightCollective(NamedTuple):
    phase: str
    collective: str
    rounds: int
    """How many of a step's micro-batches have it."""
    parts: list[tuple[Parallelism, Messages]]
    """The ranks that hold copies, and what they send. The routed experts may have fewer copies than the rest."""


def reshards(layout: Parallelism) -> bool:
    """Whether FSDP frees each layer after each pass. As in torchtitan, a pipeline stage stays whole for the step."""
    return layout.fsdp and layout.pp == 1


def weight_collectives(plan: Plan) -> Iterator[WeightCollective]:
    layout = plan.rank.parallelism
    if layout.copies().dp == 1 and layout.copies(routed=True).dp == 1:
        return
    collectives = [
        (FORWARD, "all_gather"),
        *[(BACKWARD, "all_gather")] * reshards(layout),
        (BACKWARD, "reduce_scatter"),
    ]
    for phase, op in collectives if layout.fsdp else [(BACKWARD, "all_reduce")]:
        parts = _parts(plan, plan.mode.replica_messages(plan, phase, op))
        rounds = plan.mode.micro_batches if reshards(layout) else 1
        yield WeightCollective(phase, op, rounds, [(copies, sent) for copies, sent in parts if copies.dp > 1])


def _parts(plan: Plan, messages: Messages) -> list[tuple[Parallelism, Messages]]:
    layout = plan.rank.parallelism
    if layout.expert_ranks == 1:
        return [(layout.copies(), messages)]
    routed = {block: (n, size) for block, (n, _) in messages.items() if (size := plan.whole[block].routed_bytes)}
    rest = {block: (n, size - plan.whole[block].routed_bytes) for block, (n, size) in messages.items()}
    return [(layout.copies(), rest), (layout.copies(routed=True), routed)]


def block_shards(plan: Plan, block: str) -> float:
    """A block's parameters over those that this rank updates."""
    layout, held = plan.rank.parallelism, plan.whole[block]
    if layout.expert_ranks == 1 or not held.routed_parameters:
        return layout.weight_shards
    own = held.routed_parameters / layout.copies(routed=True).weight_shards
    return held.parameters / (own + (held.parameters - held.routed_parameters) / layout.weight_shards)
