"""A worker's collectives: NCCL on GPUs, gloo on CPUs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from layersim.measure.ranks.store import connect
from layersim.measure.ranks.team import Team
from layersim.measure.workers.faults import explain
from layersim.measure.workers.status import announce
from layersim.spec.cards import Card
from layersim.spec.request.torchrun import Launch

GRACE_S = 10.0
"""How long a rank whose peer has gone waits for the peer's own, better message."""

# torch 2.13 renames these.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Meeting:
    """What a worker needs to find the other ranks' workers for one job."""

    launch: Launch
    name: str
    timeout_s: float


def library_for(card: Card) -> str:
    return "gloo" if card.is_cpu else "nccl"


@contextmanager
def process_group(meeting: Meeting, card: Card) -> Iterator[Team]:
    """A failure inside goes straight to the store: with a collective under way, this worker may never answer."""
    launch, store = meeting.launch, connect(meeting.launch)
    team = Team(launch, store, meeting.name)
    try:
        team.gather(None, announce)
        announce(f"connecting the ranks through {library_for(card)}")
        dist.init_process_group(
            library_for(card),
            store=dist.PrefixStore(team.new_name(), store),
            rank=launch.rank,
            world_size=launch.size,
            # The worker's own limit comes first, because its message says what was under way.
            timeout=timedelta(seconds=min(meeting.timeout_s, 1e6) + 2 * GRACE_S),
        )
        yield team
        team.gather(None, announce)
        dist.destroy_process_group()
    except Exception as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            time.sleep(GRACE_S)
        team.fail(team.signed(explain(error)))
        raise


def summed(x: Tensor) -> Tensor:
    """In place, as engines do it."""
    dist.all_reduce(x := x.contiguous())
    return x


def largest(x: Tensor) -> Tensor:
    dist.all_reduce(x := x.contiguous(), dist.ReduceOp.MAX)
    return x


def side_by_side(x: Tensor) -> Tensor:
    """Every rank's x [tokens, width] as [tokens, ranks * width]."""
    stacked = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
    all_gather(stacked, x.contiguous())
    return stacked.view(-1, *x.shape).transpose(0, 1).flatten(1)


@torch.no_grad()
def copy_from_leader(x: Tensor) -> None:
    dist.broadcast(x.detach(), 0)
