"""Connects the ranks through torchrun's store, and runs their collectives: NCCL on GPUs, gloo on CPUs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from layersim.measure.ranks.team import Team
from layersim.measure.workers.faults import explain
from layersim.measure.workers.status import announce
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError
from layersim.spec.request.torchrun import Launch

CONNECT_S = 300.0
GRACE_S = 10.0
"""How long a rank whose peer has gone waits for the peer's own, better message."""

Collective = Callable[[Tensor], Tensor]
_SUBGROUPS = WeakKeyDictionary[Any, dict[tuple[int, int], dist.ProcessGroup]]()

# torch 2.13 renames these.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Rendezvous:
    """What a worker needs to find the other ranks' workers for one job."""

    launch: Launch
    name: str
    timeout_s: float


def connect(launch: Launch, may_host: bool = False) -> dist.Store:
    """Connects to the key-value store. torchrun's agent hosts it, unless it leaves that to rank 0."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    hosts = may_host and launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = dist.TCPStore(host, int(port), None, hosts, timedelta(seconds=CONNECT_S), wait_for_workers=False)
    except (RuntimeError, ValueError) as error:
        raise LayersimError(f"rank {launch.rank} cannot reach torchrun at {host}:{port}: {error}") from None
    # The store outlives a restart of the ranks, and would still hold the failure that caused it.
    return dist.PrefixStore(f"layersim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def library_for(card: Card) -> str:
    return "gloo" if card.is_cpu else "nccl"


@contextmanager
def process_group(rendezvous: Rendezvous, card: Card) -> Iterator[Team]:
    """A failure inside is written straight to the store, because a worker in a collective may never reply."""
    launch, store = rendezvous.launch, connect(rendezvous.launch)
    team = Team(launch, store, rendezvous.name)
    try:
        team.gather(None, announce)
        announce(f"connecting the ranks through {library_for(card)}")
        dist.init_process_group(
            library_for(card),
            store=dist.PrefixStore(team.new_name(), store),
            rank=launch.rank,
            world_size=launch.size,
            # The worker's own limit comes first, because its message says what was under way.
            timeout=timedelta(seconds=min(rendezvous.timeout_s, 1e6) + 2 * GRACE_S),
        )
        yield team
        team.gather(None, announce)
        dist.destroy_process_group()
    except Exception as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            time.sleep(GRACE_S)
        team.fail(team.with_rank(explain(error)))
        raise


def members(ranks: int | None, stride: int = 1) -> dist.ProcessGroup | None:
    """This rank's group of `ranks` that lie `stride` apart. All ranks must first ask for it at the same time."""
    size = dist.get_world_size()
    if ranks is None or ranks == size:
        return None
    known = _SUBGROUPS.setdefault(dist.group.WORLD, {})
    if (ranks, stride) not in known:
        firsts = (first for first in range(size) if first // stride % ranks == 0)
        every = [list(range(first, first + ranks * stride, stride)) for first in firsts]
        known[ranks, stride], _ = dist.new_subgroups_by_enumeration(every)
    return known[ranks, stride]


class Communicate(torch.autograd.Function):
    """Runs a collective in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective | None, backward: Collective | None) -> Tensor:
        ctx.collective = backward
        return (forward(x) if forward else x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient) if ctx.collective else gradient, None, None


def all_reduce_sum(x: Tensor, ranks: int | None = None) -> Tensor:
    """Sums in place, as engines do."""
    dist.all_reduce(x := x.contiguous(), group=members(ranks))
    return x


def all_reduce_max(x: Tensor, ranks: int | None = None) -> Tensor:
    dist.all_reduce(x := x.contiguous(), dist.ReduceOp.MAX, members(ranks))
    return x


def all_gather_columns(x: Tensor, ranks: int | None = None) -> Tensor:
    """Every rank's x [tokens, width] as [tokens, ranks * width]."""
    stacked = x.new_empty((ranks or dist.get_world_size()) * len(x), x.shape[1])
    all_gather(stacked, x.contiguous(), group=members(ranks))
    return stacked.view(-1, *x.shape).transpose(0, 1).flatten(1)


FUNCTIONS = {"all_reduce": all_reduce_sum, "all_gather": all_gather_columns}
"""What runs each collective of the TP ranks."""


def bare_calls(part: Tensor, whole: Tensor) -> dict[str, Callable[..., object]]:
    """Each collective without any copy, as the link table times it. `whole` has a `part` for each rank."""
    return {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(all_gather, whole, part),
        "reduce_scatter": partial(reduce_scatter, part, whole),
    }
