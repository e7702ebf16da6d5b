"""Give every GPU event of any trace to an op: by our labels where it has them, or else by the rules."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, compress
from math import inf
from typing import NamedTuple

from layersim.spec.results.analysis import UNKNOWN
from layersim.trace.attribute import exclusive_ms, lost_launches
from layersim.trace.callers import Callers, launch_callers, with_node_scopes
from layersim.trace.labels import parse_op_label, parse_step_label
from layersim.trace.reading import Recording
from layersim.trace.rules import COLLECTIVES, RULES, found
from layersim.trace.timeline import RUNNING_NODE, Record, correlation, end, in_order

NO_BLOCK = "-"
_ENGINE_STEP = re.compile(r"execute_(context|new|\d+_context)_\d+|step\[[A-Za-z_]+[ \]]")
_PROFILER_STEP = re.compile(r"ProfilerStep#\d+")


class OpPlace(NamedTuple):
    op: str
    block: str
    phase: str


@dataclass
class Tally:
    calls: int = 0
    ms: float = 0.0
    """The share of the GPU's busy time, in which overlap counts once."""
    summed_ms: float = 0.0
    """The sum of the whole durations, including any overlap."""


@dataclass(frozen=True)
class Sorted:
    kernels: dict[OpPlace, dict[str, Tally]]
    elapsed_ms: float
    steps: int | None
    labelled: bool
    without_callers: int
    lost_kernels: bool


def sort_kernels(recording: Recording, device: int) -> Sorted:
    gpu = in_order(record for record in recording.gpu if record["args"]["device"] == device)
    scopes, api_calls = with_node_scopes(in_order(recording.scopes)), in_order(recording.api_calls)
    ran = set(map(correlation, gpu)) - {None}
    launches = [call for call in api_calls if correlation(call) in ran]
    callers = launch_callers(scopes, launches)
    places = list(_places(gpu, callers))

    kernels: dict[OpPlace, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for record, place, ms in _shares(gpu, places):
        tally = kernels[place][record["name"]]
        tally.calls += 1
        tally.ms += ms
        tally.summed_ms += record["dur"] / 1e3
    return Sorted(
        kernels,
        elapsed_ms=(max(map(end, gpu)) - gpu[0]["ts"]) / 1e3,
        steps=_count_steps(scopes, launches),
        labelled=any(place.block != NO_BLOCK for place in kernels),
        without_callers=sum(not callers.get(correlation(record)) for record in gpu),
        lost_kernels=lost_launches(api_calls, recording.gpu)[0] > 0,
    )


def _places(gpu: list[Record], callers: dict[int | None, Callers]) -> Iterator[OpPlace]:
    names = {record["name"] for record in gpu}
    rules = [rule for rule in RULES if rule.applies(names)]

    @cache
    def place(kernel: str, chain: Callers, previous: str) -> OpPlace:
        phase = "backward" if RUNNING_NODE in chain else "forward"
        if label := next(filter(None, map(parse_op_label, reversed(chain))), None):
            return OpPlace(label[1], label[0], "optimizer" if label[1] == "optimizer" else phase)
        op = next((rule.op for rule in rules if rule.fits(kernel, chain, previous)), UNKNOWN)
        if not chain and found(r"bwd|backward|bprop", kernel):
            phase = "backward"
        return OpPlace(op, NO_BLOCK, "optimizer" if op == "optimizer" else phase)

    last: dict[str, str] = {}
    for record in gpu:
        yield place(record["name"], callers.get(correlation(record), ()), last.get(record["tid"], ""))
        last[record["tid"]] = record["name"]


def _shares(gpu: list[Record], places: list[OpPlace]) -> Iterator[tuple[Record, OpPlace, float]]:
    """Divides the busy time among the records. A collective gets only the time that overlaps no compute kernel."""

    def side(collective: bool) -> tuple[list[Record], list[OpPlace], list[float]]:
        kept = [(place.op in COLLECTIVES) == collective for place in places]
        records = list(compress(gpu, kept))
        return records, list(compress(places, kept)), list(exclusive_ms(records))

    compute, compute_places, compute_ms = side(collective=False)
    yield from zip(compute, compute_places, compute_ms, strict=True)
    ends = list(accumulate(map(end, compute), max))
    done_ms = [0.0, *accumulate(compute_ms)]

    def computed_ms(moment: float) -> float:
        index = bisect_right(ends, moment)
        running_ms = compute_ms[index] - (ends[index] - moment) / 1e3 if index < len(ends) else 0.0
        return done_ms[index] + max(running_ms, 0.0)

    for record, place, ms in zip(*side(collective=True), strict=True):
        hidden_ms = computed_ms(end(record)) - computed_ms(end(record) - ms * 1e3)
        yield record, place, max(ms - hidden_ms, 0.0)


def _count_steps(scopes: list[Record], launches: list[Record]) -> int | None:
    """Counts only steps that launched something, because the profiler leaves an empty step at the end."""
    starts = [launch["ts"] for launch in launches]
    names = {scope["name"] for scope in scopes}
    for is_step in (parse_step_label, _ENGINE_STEP.match, _PROFILER_STEP.fullmatch):
        marks = {name for name in names if is_step(name) is not None}
        steps = _outermost(scope for scope in scopes if scope["name"] in marks)
        if count := sum(bisect_left(starts, step["ts"]) < bisect_left(starts, end(step)) for step in steps):
            return count
    return None


def _outermost(marks: Iterable[Record]) -> Iterator[Record]:
    """An engine's scheduler and its model runner may both mark one step. `marks` are `in_order`."""
    open_until = -inf
    for mark in marks:
        if end(mark) > open_until:
            open_until = end(mark)
            yield mark
