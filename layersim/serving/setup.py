"""Chooses the backends of a stream's prefill and decode steps."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from layersim.backends.selection import checked_names, require_used, used_names
from layersim.measure.workers.worker import Progress
from layersim.ops import OPS
from layersim.planning.memory import CachePages, cache_pages
from layersim.planning.modes import plan_of
from layersim.serving.pricing import Anchor, Anchors, Prices
from layersim.spec.cards import GIB, Card
from layersim.spec.errors import DoesNotFit, LayersimError
from layersim.spec.request.decoding import MAX_RUNNING, Stream
from layersim.spec.request.options import Request
from layersim.spec.results.comparison import BackendTime, OpRanking
from layersim.spec.results.step import Result, least_sure
from layersim.step import fastest, what_if
from layersim.step.fusions import named_fusions
from layersim.step.setup import Setup, make_setup

RANKED_BATCHES = (1, 16, 64, 256)
"""A decode step gets the backends that are fastest at the nearest of these batches, whatever the stream's load."""


class Run(NamedTuple):
    result: Result
    prices: Prices
    evaluated: Callable[[Anchor], Result]
    """The steps as they were measured or estimated. In a what-if, those of `prices` differ from them."""


@dataclass(frozen=True, kw_only=True)
class ServingSetup(Setup):
    """The fields of `Setup` are those of its largest prefill step, apart from `request` and `choice`."""

    prefill: Setup
    decode: Setup
    pages: CachePages
    anchors: Anchors
    most_batch: int = 1
    """The most of the longest requests that a decode step could have at any load."""
    rankings: Mapping[Anchor, Sequence[OpRanking]] | None = None
    """For each of `ranked_steps`. It is set once the fastest backends have been chosen."""
    runs: dict[int, Run] = field(default_factory=dict)
    """What each of its results was priced from, by the result's `id`."""

    @property
    def parts(self) -> tuple[Setup, ...]:
        return self.prefill, self.decode

    @property
    def stream(self) -> Stream:
        assert self.request.stream
        return self.request.stream

    def step_setup(self, anchor: Anchor) -> Setup:
        part = self.decode if anchor.mode == "decode" else self.prefill
        setup = make_setup(_step_request(part.request, anchor), None if self.estimator else self.card)
        return setup if self.rankings is None else fastest.with_fastest(setup, self.rankings[self._ranked_on(anchor)])

    @property
    def ranked_steps(self) -> list[Anchor]:
        """The steps on which backends are ranked."""
        return list(dict.fromkeys(map(self._ranked_on, self.anchors.every())))

    def _ranked_on(self, anchor: Anchor) -> Anchor:
        if anchor.mode != "decode":
            return self.anchors.largest_prefill()
        nearest = next((size for size in RANKED_BATCHES if len(anchor.seqlens) <= 2 * size), RANKED_BATCHES[-1])
        return self.anchors.decode(min(nearest, self.most_batch), self.anchors.contexts[-1])

    def with_fastest(self, rankings: Mapping[Anchor, Sequence[OpRanking]], warnings: Iterable[str]) -> "ServingSetup":
        prefill = fastest.with_fastest(self.prefill, rankings[self.anchors.largest_prefill()])
        decode = fastest.with_fastest(self.decode, rankings[self._ranked_on(self.anchors.largest_decode())])
        changed = replace(self, prefill=prefill, decode=decode, rankings=rankings, runs={}, preset=prefill.preset)
        return replace(changed, choice=prefill.choice | decode.choice, warnings=(*self.warnings, *warnings))

    def capacity_bytes(self, activation_bytes: float) -> int:
        """What is left for the caches."""
        stream, budget = self.stream, self.engine.budget_bytes(self.card, activation_bytes)
        prompts = [stream.input.most] * (1 + stream.token_budget // stream.input.most)
        in_flight = self.pages.in_flight_bytes(prompts, stream.token_budget)
        return int(budget - self.decode.plan.total.weight_bytes - activation_bytes - in_flight)

    @property
    def longest_bytes(self) -> int:
        """The caches of the longest request. Its last token is never fed back, so that takes no room."""
        return self.pages.sequence_bytes(
            self.stream.input.most + self.stream.output.most - 1 + self.request.drafts.count
        )

    def require_room(self, activation_bytes: float) -> None:
        if self.longest_bytes <= (capacity := self.capacity_bytes(activation_bytes)):
            return
        stream, weights = self.stream, self.decode.plan.total.weight_bytes / GIB
        larger = "--tp or --expert-ranks" if self.request.rank.parallelism.expert_ranks > 1 else "--tp"
        raise DoesNotFit(
            f"a request of {stream.input.most + stream.output.most:,} tokens can never fit: its caches need "
            f"{self.longest_bytes / GIB:,.1f} GiB, and {weights:,.1f} GiB of weights leave "
            f"{max(0, capacity) / GIB:,.1f} GiB for them on {self.card.name}; use a larger {larger}, FP8 or "
            "shorter requests"
        )


def make_serving_setup(request: Request, local: Card | None) -> ServingSetup:
    assert request.stream
    if request.trace and not local:
        raise LayersimError("--trace records a real run, and this is an estimate; run on a GPU or with --device cpu")
    overrides, load = checked_names(request.backends), request.stream.concurrency or request.stream.requests
    most = min(-(-load // request.rank.parallelism.dp), MAX_RUNNING)
    anchors = Anchors(request, most)
    steps = [_step_request(request, anchor) for anchor in (anchors.largest_prefill(), Anchor("decode", (2,)))]
    plans = named_fusions(list(map(plan_of, steps)), overrides) if overrides else []
    ops = [[OPS[call.op] for call in plan.calls] for plan in plans] or [[], []]
    require_used(overrides, [*ops[0], *ops[1]])
    prefill, lone = (
        make_setup(replace(step, backends=used_names(overrides, own)), local)
        for step, own in zip(steps, ops, strict=True)
    )
    what_if.check_gains(request.what_if, [prefill.plan, lone.plan], prefill.card)
    pages = cache_pages(lone.plan, prefill.engine)
    whole = replace(prefill, request=request, choice=prefill.choice | lone.choice)
    setup = ServingSetup(**vars(whole), prefill=prefill, decode=lone, pages=pages, anchors=anchors)
    setup.require_room(max(prefill.plan.live_bytes))
    # Steps with more sequences than the caches can hold never run, and might not fit if they were measured.
    fitting = setup.capacity_bytes(0) // max(1, pages.sequence_bytes(request.stream.input.least))
    anchors = Anchors(request, min(most, fitting))
    batch = min(setup.capacity_bytes(0) // max(1, setup.longest_bytes), request.stream.token_budget // anchors.width)
    return replace(setup, anchors=anchors, most_batch=batch, decode=setup.step_setup(anchors.largest_decode()))


def _step_request(request: Request, anchor: Anchor) -> Request:
    return replace(
        request, mode=anchor.mode, seqlens=anchor.seqlens, prefix=anchor.prefix, stream=None, what_if={}, trace=None
    )


def with_each_steps_fastest(
    setup: ServingSetup, progress: Progress, named: Collection[str], known: dict[Anchor, fastest.Ranking]
) -> ServingSetup:
    """Streams that differ only in their load can share `known`, which collects the steps that have been ranked."""
    for anchor in setup.ranked_steps:
        if anchor not in known:
            known[anchor] = fastest.rank_backends(setup.step_setup(anchor), progress, named)
    warnings = dict.fromkeys(text for anchor in setup.ranked_steps for text in known[anchor][1])
    return setup.with_fastest({anchor: known[anchor][0] for anchor in setup.ranked_steps}, warnings)


def rank_for_preset(setup: ServingSetup, progress: Progress, named: Collection[str]) -> fastest.Ranking:
    """Ranks by the time in the stream's largest prefill and decode steps, as often as the stream would need them.

    A preset has one backend for each op, so an op of both steps keeps only the backends that ran in both.
    """
    request, stream = setup.request, setup.stream
    per_request = (
        (stream.input.mean - request.prefix) / stream.token_budget,
        stream.output.mean / request.drafts.accepted / len(setup.decode.plan.seqlens),
    )
    times: dict[tuple[str, str], list[BackendTime]] = {}
    parts, warnings = Counter[str](), list[str]()
    for part, steps in zip(setup.parts, per_request, strict=True):
        ranking, own = fastest.rank_backends(part, progress, named, try_all=True)
        parts.update(entry.op for entry in ranking)
        warnings += own
        for entry in ranking:
            for time in entry.times:
                scaled = replace(time, ms=time.ms * steps * stream.requests / request.rank.parallelism.dp)
                times.setdefault((entry.op, time.backend), []).append(scaled)
    totals: Mapping[tuple[str, str], BackendTime] = {
        (op, name): BackendTime(name, sum(time.ms for time in own), least_sure(time.source for time in own))
        for (op, name), own in times.items()
        if len(own) == parts[op]
    }
    return fastest.ranked(totals, setup.choice), list(dict.fromkeys(warnings))
