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
    rankings: Mapping[str, Sequence[OpRanking]] | None = None
    """For the steps of each mode. It is set once the fastest backends have been chosen."""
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
        return setup if self.rankings is None else fastest.with_fastest(setup, self.rankings[anchor.mode])

    def with_fastest(self, rankings: Mapping[str, Sequence[OpRanking]], warnings: Iterable[str]) -> "ServingSetup":
        prefill, decode = (fastest.with_fastest(part, rankings[part.request.mode]) for part in self.parts)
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
    return replace(setup, anchors=anchors, decode=setup.step_setup(anchors.largest_decode()))


def _step_request(request: Request, anchor: Anchor) -> Request:
    return replace(
        request, mode=anchor.mode, seqlens=anchor.seqlens, prefix=anchor.prefix, stream=None, what_if={}, trace=None
    )


def with_each_modes_fastest(setup: ServingSetup, progress: Progress, named: Collection[str]) -> ServingSetup:
    """The prefill and the decode steps each get the backends that are fastest in the largest of them."""
    found = {part.request.mode: fastest.rank_backends(part, progress, named) for part in setup.parts}
    warnings = dict.fromkeys(text for _, own in found.values() for text in own)
    return setup.with_fastest({mode: ranking for mode, (ranking, _) in found.items()}, warnings)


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
