"""Deals a stream's requests to the replicas, and runs each replica's share through its own scheduler."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layersim.measure.workers.worker import Progress
from layersim.serving.batch import ServedRequest
from layersim.serving.lock_step import Member, serve
from layersim.serving.pricing import Prices
from layersim.serving.scheduler import Scheduler

STEPS_PER_UPDATE = 1000


class Share(NamedTuple):
    """The part of a stream that one replica serves."""

    requests: list[ServedRequest]
    concurrency: int | None
    copies: int
    """The replicas that get the same share. One of them is run for all."""


@dataclass(frozen=True)
class Replica:
    """A replica that has served its share. Those that share experts have their prices and steps in common."""

    share: Share
    scheduler: Scheduler
    prices: Prices
    prefill_steps: int
    decode_steps: int


def shares_of(
    requests: Sequence[ServedRequest], concurrency: int | None, replicas: int, joined: int = 1
) -> Iterator[list[Share]]:
    """Yields the shares of each group of `joined` replicas, but of equal groups only once.

    Requests go to the replicas in turn. With `concurrency`, the clients do, and each stays with its replica.
    """
    clients = concurrency or replicas
    dealt: list[list[ServedRequest]] = [[] for _ in range(replicas)]
    for number, request in enumerate(requests):
        dealt[number % clients % replicas].append(request)
    loads = [concurrency and len(range(index, concurrency, replicas)) for index in range(replicas)]
    keys = [
        (load, *((each.prompt_tokens, each.output_tokens, each.arrived_ms) for each in own))
        for own, load in zip(dealt, loads, strict=True)
    ]
    groups = [tuple(keys[first : first + joined]) for first in range(0, replicas, joined)]
    for group, alike in Counter(groups).items():
        places = ((groups.index(group) * joined + group.index(key), count) for key, count in Counter(group).items())
        yield [Share(dealt[at], loads[at], alike * count) for at, count in places]


def run_group(
    shares: Sequence[Share], new_scheduler: Callable[[], Scheduler], prices: Prices, progress: Progress
) -> list[Replica]:
    schedulers, counts = [new_scheduler() for _ in shares], [0, 0]
    pairs, requests = list(zip(shares, schedulers, strict=True)), [each for own in shares for each in own.requests]
    steps = serve([Member(scheduler, *share) for share, scheduler in pairs], prices.step_ms)
    for number, step in enumerate(steps, 1):
        if not number % STEPS_PER_UPDATE:
            progress(
                f"serving: {sum(bool(each.last_token_ms) for each in requests):,} of {len(requests):,} requests done"
            )
        prices.add(step)
        counts[not step.prompts] += step.repeats
    return [Replica(share, scheduler, prices, *counts) for share, scheduler in pairs]
