"""Finds the highest concurrency at which a layout meets the targets for TTFT and TPOT."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from layersim.measure.workers.worker import Progress, prefixed
from layersim.serving.pricing import Anchor, most_decoding
from layersim.serving.run import IN_UNISON, run_stream, with_what_if
from layersim.serving.setup import make_serving_setup, with_each_steps_fastest
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.catalog import Config
from layersim.spec.request.decoding import MAX_RUNNING
from layersim.spec.request.options import Request, make_request
from layersim.spec.results.layouts import Load, RankedLayout
from layersim.spec.results.modes import Served
from layersim.spec.results.step import Result
from layersim.step.fastest import Ranking, ops_named_in

GROWTH = 4
"""The most by which one try raises the concurrency. A stream's cost grows with its square, so the search starts low."""
OVERSHOOT = 1.1
"""A try aims this far beyond the concurrency at which the last two would reach the target."""

NEAR_MISS, FIRST_LOADS = 1.5, (1, 2, 4)
"""A few requests can be faster than one, as when their prompts outgrow a slow CUDA graph or their random lengths are
shorter. So while a layout misses its target by less than this factor, the next of these loads is tried."""

CLEARLY_FASTER = 1.02
"""Where no target is the limit, a lower concurrency is preferred if its rate is this much higher."""

Targets = Mapping[str, float]
"""The longest mean `TTFT` and `TPOT` in milliseconds. Either may be missing."""


def best_load(config: Config, options: dict[str, Any], targets: Targets, progress: Progress) -> RankedLayout:
    """Every replica gets the same concurrency, which is what the search counts."""
    replicas, runs = options["dp"], dict[int, Result]()
    steps, rankings = dict[Anchor, Result](), dict[Anchor, Ranking]()

    def request_at(each: int) -> Request:
        return make_request(config, **options, concurrency=each * replicas)

    def excess_at(each: int) -> float:
        if each not in runs:
            request, doing = request_at(each), prefixed(f"concurrency {each * replicas:,}", progress)
            doing("estimating")
            setup = make_serving_setup(request, None)
            if request.fastest:
                setup = with_each_steps_fastest(setup, doing, ops_named_in(request), rankings)
            runs[each] = with_what_if(setup, run_stream(setup, doing, steps=steps), request.what_if)
        return max(_ratios(runs[each], targets).values(), default=0.0)

    excess_at(1)
    most, limit = _most_load(_served(runs[1]).max_concurrency // replicas, request_at)
    found = highest_within(excess_at, most)
    if found < most:
        limit = listing((name for name, ratio in _ratios(runs[found + 1], targets).items() if ratio > 1), "and")
    chosen, meeting = found or min(runs, key=excess_at), [each for each in runs if excess_at(each) <= 1]
    best = max(meeting, key=lambda each: runs[each].tokens_per_s_per_gpu, default=chosen)
    if found == most and runs[best].tokens_per_s_per_gpu > CLEARLY_FASTER * runs[chosen].tokens_per_s_per_gpu:
        chosen, limit = best, "throughput"
    result = runs[chosen]
    loads = (_load(runs[each], excess_at(each) <= 1) for each in sorted(runs))
    layout = RankedLayout(
        options | {"concurrency": chosen * replicas},
        result.tokens_per_s_per_gpu,
        excess=excess_at(chosen) or None,
        ttft_ms=_served(result).ttft_ms,
        tpot_ms=_served(result).tpot_ms,
        peak_gib=result.memory_gib.peak,
        loads=tuple(loads),
        warnings=result.warnings,
        in_unison=IN_UNISON in result.warnings,
    )
    return (
        replace(layout, meets=True, limit=limit) if found else replace(layout, reason=_misses(result, targets, chosen))
    )


def highest_within(excess_at: Callable[[int], float], most: int) -> int:
    """A load whose excess is at most 1 while the next one's is above it, or `most`; 0 if the lowest loads exceed.

    The excess is nearly linear in the load, so the next try is interpolated. Halving takes over if that stalls.
    """
    near = takewhile(lambda load: load <= most and excess_at(load) <= NEAR_MISS, FIRST_LOADS)
    if not (low := next((load for load in near if excess_at(load) <= 1), 0)):
        return 0
    before, high, stalls = low, most + 1, 0
    while high - low > 1:
        if high > most:
            guess = most if most <= 2 * GROWTH * low and excess_at(low) * most <= 2 * low else GROWTH * low
            if (rise := excess_at(low) - excess_at(before)) > 0:
                guess = int(min(guess, OVERSHOOT * (low + (low - before) * (1 - excess_at(low)) / rise)))
            before = low
        elif stalls > 2:
            guess = (low + high) // 2
        else:
            guess = low + int((high - low) * (1 - excess_at(low)) / (excess_at(high) - excess_at(low)))
        guess, width, bounded = min(high - 1, max(low + 1, guess)), high - low, high <= most
        low, high = (guess, high) if excess_at(guess) <= 1 else (low, guess)
        stalls = stalls + 1 if bounded and high - low > (width + 1) // 2 else 0
    return low


def _most_load(fitting: int, request_at: Callable[[int], Request]) -> tuple[int, str]:
    """The highest concurrency of a replica at which no request must queue, and what sets it."""
    most, limit = (fitting, "memory") if fitting < MAX_RUNNING else (MAX_RUNNING, "the engine")
    if (exchanged := most_decoding(request_at(1))) < most:
        most, limit = exchanged, "DeepEP"
    while most > 1:
        try:
            request_at(most)
            break
        except LayersimError:
            most, limit = most * 9 // 10, "the longest stream that layersim runs"
    return most, limit


def _served(result: Result) -> Served:
    assert result.serving
    return result.serving


def _ratios(result: Result, targets: Targets) -> dict[str, float]:
    times_ms = {"TTFT": _served(result).ttft_ms, "TPOT": _served(result).tpot_ms or 0}
    return {name: times_ms[name] / target_ms for name, target_ms in targets.items()}


def _load(result: Result, meets: bool) -> Load:
    served = _served(result)
    return Load(served.stream.concurrency or 0, result.tokens_per_s_per_gpu, served.ttft_ms, served.tpot_ms, meets)


def _misses(result: Result, targets: Targets, load: int) -> str:
    missed = (
        f"{name} is {ratio * targets[name]:,.2f} ms against a target of {targets[name]:g} ms"
        for name, ratio in _ratios(result, targets).items()
        if ratio > 1
    )
    at_once = "one request" if load == 1 else f"{load} requests"
    return f"{listing(missed, 'and')}, even with {at_once} at a time on each replica"
