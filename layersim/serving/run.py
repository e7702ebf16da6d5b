"""Runs a stream of requests through the scheduler, and makes a result of the whole run."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from statistics import fmean

import numpy as np

from layersim.measure.workers.worker import SHARED, Progress, Worker, prefixed, quiet
from layersim.planning.memory import memory_of
from layersim.planning.modes.prefill import is_dense
from layersim.serving.batch import BytesFor, ServedRequest
from layersim.serving.load import overload_warnings, queue_warnings
from layersim.serving.pricing import Anchor, Prices
from layersim.serving.replicas import Replica, run_group, shares_of
from layersim.serving.scheduler import Scheduler
from layersim.serving.setup import Run, ServingSetup
from layersim.spec.cards import GIB
from layersim.spec.request.decoding import MAX_RUNNING, Stream
from layersim.spec.request.what_if import CallTime, Gains, op_and_block
from layersim.spec.request.workload import describe_seqlens
from layersim.spec.results.modes import Served
from layersim.spec.results.step import Host, Load, OpRow, Result, WhatIf, least_sure
from layersim.step import assumed_calls, what_if
from layersim.step.estimated import is_origin_warning, origin_warnings
from layersim.step.evaluate import evaluate
from layersim.step.named_calls import calls_in
from layersim.step.rows import merged_kernels

NOTABLE_SHARE = 0.1
"""A row takes the least certain source among the steps that give at least this share of its time."""
IN_UNISON = (
    "these requests are all alike, as in a benchmark, so the replicas that share experts prefill in the same steps; "
    "in live traffic each one's prefills hold up the others, which a range for --output shows"
)


def run_stream(
    setup: ServingSetup, progress: Progress, worker: Worker = SHARED, steps: dict[Anchor, Result] | None = None
) -> Result:
    """Streams that differ only in their load can share `steps`, which collects those that have been evaluated."""
    evaluated = _evaluator(setup, progress, worker, {} if steps is None else steps)
    result, prices = _run(setup, evaluated, progress)
    setup.runs[id(result)] = Run(result, prices, evaluated)
    return result


def gpu_speedup(before: Run, after: Run) -> float:
    """For one stream. At a `rate`, a faster server makes more and smaller steps, so both are priced at the first's."""
    assert before.result.serving
    after_ms = after.prices.busy_ms(before.prices.used) if before.result.serving.stream.rate else after.result.total_ms
    return before.result.total_ms / after_ms


def with_what_if(setup: ServingSetup, result: Result, gains: Gains) -> Result:
    """Runs the stream again with faster steps, because they change the batches too."""
    if not gains:
        return result
    before = setup.runs[id(result)]
    steps: dict[Anchor, Result] = {}

    def assumed(anchor: Anchor) -> Result:
        if anchor not in steps:
            steps[anchor] = assumed_calls.with_what_if(setup.step_setup(anchor), before.evaluated(anchor), gains)
        return steps[anchor]

    after, prices = _run(setup, assumed, quiet, result.warnings)
    parts = [step.what_if for step in steps.values() if step.what_if]
    ops, bounded = {op: gain for part in parts for op, gain in part.ops.items()}, all(p.upper_bound for p in parts)
    warnings = tuple(dict.fromkeys((*after.warnings, *_what_if_warnings(setup, gains))))
    speedup, step_speedup = gpu_speedup(before, Run(after, prices, before.evaluated)), result.step_ms / after.step_ms
    after = replace(after, warnings=warnings, what_if=WhatIf(ops, result.total_ms, speedup, bounded, step_speedup))
    setup.runs[id(after)] = Run(after, prices, before.evaluated)
    return after


def _what_if_warnings(setup: ServingSetup, gains: Gains) -> Iterator[str]:
    for key, gain in gains.items():
        if isinstance(gain, CallTime):
            yield what_if.one_time_for_all(key)
        for part in setup.parts if "+" in key else ():
            if not calls_in(part.plan, op_and_block(key)[0]):
                yield f"{part.request.mode} steps have no {key} to fuse, so they keep their times"


def requests_of(stream: Stream, seed: int) -> list[ServedRequest]:
    """The lengths do not depend on how requests arrive. At a `rate`, they arrive as a Poisson process."""
    draw = random.Random(seed)
    sizes = [[draw.randint(n.least, n.most) for n in (stream.input, stream.output)] for _ in range(stream.requests)]
    gaps_ms = (1e3 * draw.expovariate(stream.rate) if stream.rate else 0.0 for _ in sizes[1:])
    arrivals_ms = accumulate(gaps_ms, initial=0.0)
    return [ServedRequest(prompt, output, at_ms) for (prompt, output), at_ms in zip(sizes, arrivals_ms, strict=True)]


def _evaluator(
    setup: ServingSetup, progress: Progress, worker: Worker, steps: dict[Anchor, Result]
) -> Callable[[Anchor], Result]:
    """`--trace` records the first prefill step and the first decode step, in a file each."""

    def result_of(anchor: Anchor) -> Result:
        if anchor not in steps:
            step = setup.step_setup(anchor)
            if all(done.mode != anchor.mode for done in steps):
                step = replace(step, request=replace(step.request, trace=setup.request.trace))
            doing = prefixed(f"{anchor.mode} of {describe_seqlens(anchor.seqlens)}", progress)
            steps[anchor] = evaluate(step, doing, worker)
        return steps[anchor]

    return result_of


def _run(
    setup: ServingSetup, result_of: Callable[[Anchor], Result], progress: Progress, known: tuple[str, ...] | None = None
) -> tuple[Result, Prices]:
    """`known` has the warnings of the run that a what-if starts from."""
    request, stream, pages = setup.request, setup.request.stream, setup.pages
    assert stream
    largest = result_of(setup.anchors.largest_prefill())
    activation_bytes = largest.memory_gib.activations * GIB
    setup.require_room(activation_bytes)
    capacity, requests = setup.capacity_bytes(activation_bytes), requests_of(stream, request.values.seed)
    if request.trace and stream.output.most > 1:
        result_of(setup.anchors.largest_decode())
    bytes_for, dp = _bytes_for(setup), request.rank.parallelism.dp
    limits = stream.token_budget, MAX_RUNNING, capacity
    scheduler = partial(Scheduler, *limits, bytes_for, request.drafts, request.prefix, setup.engine.mixed_steps)
    replicas, joined = list[Replica](), request.rank.parallelism.joined_replicas
    for shares in shares_of(requests, stream.concurrency, dp, joined):
        prices = Prices(request, setup.anchors, result_of, setup.decode.engine, is_dense(setup.decode.plan))
        replicas += run_group(shares, scheduler, prices, progress)
    busiest = max(replicas, key=lambda each: each.prices.busy_ms(each.prices.used))
    fullest = min((each.scheduler for each in replicas), key=lambda each: each.least_free_bytes)
    served, prices = _served(setup, replicas, busiest, dp * (capacity // max(1, setup.longest_bytes))), busiest.prices
    ops, steps = tuple(sorted(_rows(prices), key=lambda row: -row.ms)), [result_of(at) for at, _ in prices.used]
    cache_bytes, state_bytes = capacity - fullest.least_free_bytes, fullest.most_running * pages.state_bytes
    own = (text for step in steps for text in step.warnings if not is_origin_warning(text))
    origins = filter(is_origin_warning, known) if known is not None else origin_warnings(_sources(prices))
    launch_us = setup.engine.host_us
    equal = bool(stream.concurrency) and all(each.least == each.most for each in (stream.input, stream.output))
    overload = [*overload_warnings(setup, prices, served), *[IN_UNISON] * (joined > 1 and equal)]
    result = replace(
        largest,
        mode="serve",
        seqlens=request.seqlens,
        chunk=stream.token_budget,
        prefix=request.prefix,
        ops=ops,
        launches=round(sum(kernel.calls for row in ops if not row.collective for kernel in row.kernels)),
        wall_ms=None,
        memory_gib=memory_of(
            setup.decode.plan.total.weight_bytes, state_bytes, max(0, cache_bytes - state_bytes), activation_bytes
        ),
        fits=None if setup.card.is_cpu else True,
        versions={name: version for step in steps for name, version in step.versions.items()},
        load=Load(),
        compute_range_ms=_range_ms(prices),
        allocated_gib=None,
        notes=tuple(dict.fromkeys(note for step in steps for note in step.notes)),
        warnings=tuple(dict.fromkeys((*setup.warnings, *own, *origins, *queue_warnings(served, dp), *overload))),
        host=Host(setup.engine.name, launch_us, launch_us and 1e3 * prices.host_ms / launch_us),
        serving=served,
        call_costs=(),
    )
    return result, prices


def _bytes_for(setup: ServingSetup) -> BytesFor:
    """A table with an entry for each length, because the scheduler looks up a whole batch in every step."""
    page, longest = setup.pages.page_tokens, setup.stream.input.most + setup.stream.output.most
    ends = range(0, longest + setup.request.drafts.count + page, page)
    return np.repeat([setup.pages.sequence_bytes(tokens) for tokens in ends], page)[page - 1 :].__getitem__


def _served(setup: ServingSetup, replicas: list[Replica], busiest: Replica, max_concurrency: int) -> Served:
    assert setup.request.stream
    requests = [request for each in replicas for request in each.share.requests * each.share.copies]
    ttfts = [each.first_token_ms - each.arrived_ms for each in requests]
    longer = (each for each in requests if each.output_tokens > 1)
    tpots = [(each.last_token_ms - each.first_token_ms) / (each.output_tokens - 1) for each in longer]
    duration_ms, tokens = max(each.last_token_ms for each in requests), sum(each.output_tokens for each in requests)
    return Served(
        ttft_ms=fmean(ttfts),
        tpot_ms=fmean(tpots) if tpots else None,
        ttft_p99_ms=float(np.percentile(ttfts, 99)),
        tpot_p99_ms=float(np.percentile(tpots, 99)) if tpots else None,
        output_tokens_per_s=1e3 * tokens / duration_ms,
        max_concurrency=max_concurrency,
        stream=setup.request.stream,
        drafts=setup.request.drafts,
        duration_ms=duration_ms,
        output_tokens=tokens,
        prefill_steps=busiest.prefill_steps,
        decode_steps=busiest.decode_steps,
        most_running=sum(each.share.copies * each.scheduler.most_running for each in replicas),
        preemptions=sum(each.share.copies * each.scheduler.preemptions for each in replicas),
        host_bound_ms=busiest.prices.host_bound_ms,
    )


def _weighted_rows(prices: Prices) -> Iterator[tuple[str, OpRow, float]]:
    for (anchor, part), weight in prices.used.items():
        yield from ((anchor.mode, row, weight * factor) for row, factor in prices.rows(anchor, part))


def _sources(prices: Prices) -> Iterator[tuple[str, str, float]]:
    return ((row.op, row.source, n * row.ms) for _, row, n in _weighted_rows(prices) if not row.collective)


def _rows(prices: Prices) -> Iterator[OpRow]:
    """Each op's time over the whole run, with the kind of step as its phase."""
    groups: dict[tuple[str, ...], list[tuple[OpRow, float]]] = {}
    for mode, row, weight in _weighted_rows(prices):
        groups.setdefault((mode, row.op, row.block, row.backend, row.dtype), []).append((row, weight))
    for (mode, *_), group in groups.items():
        names = "ms", "overlapped_ms", "roofline_ms", "error_ms", "flops", "moved_bytes"
        totals = {name: _total(group, name) for name in names}
        notable = [row.source for row, n in group if n * row.ms >= NOTABLE_SHARE * (totals["ms"] or 0)]
        kernels = (kernel for row, n in group for kernel in merged_kernels(row.kernels, n))
        yield replace(
            group[0][0],
            phase=mode,
            calls=round(_total(group, "calls") or 0),
            source=least_sure(notable or [row.source for row, _ in group]),
            kernels=merged_kernels(kernels, 1),
            **totals,  # type: ignore[arg-type]
        )


def _total(group: list[tuple[OpRow, float]], name: str) -> float | None:
    values = [weight * value for row, weight in group if (value := getattr(row, name)) is not None]
    return math.fsum(values) if values else None


def _range_ms(prices: Prices) -> tuple[float, float] | None:
    """The steps share their samples, so their errors add up and do not average out."""
    low_ms = high_ms = 0.0
    for (anchor, part), weight in prices.used.items():
        if not (spread := (step := prices.result_of(anchor)).compute_range_ms):
            return None
        share = weight * sum(n * row.ms for row, n in prices.rows(anchor, part) if not row.collective) / step.compute_ms
        low_ms, high_ms = low_ms + share * spread[0], high_ms + share * spread[1]
    return low_ms, high_ms
