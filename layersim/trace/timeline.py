"""Sort a trace's records into the labelled steps that they belong to."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from layersim.trace.labels import is_label, parse_op_label, parse_step_label

Trace = dict[str, Any]
Record = dict[str, Any]
"""One entry of `traceEvents`; `ts` and `dur` are in microseconds."""

GPU = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
# An exported trace gives CUDA calls the category `runtime`, and labels the category `cpu_op`.
API = frozenset({"cuda_runtime", "cuda_driver", "runtime"})
HOST = frozenset({"user_annotation", "cpu_op"})
RUNNING_NODE = "autograd::engine::evaluate_function: "
"""This prefix and a node's name make the name of the scope in which autograd runs that node."""

_START = itemgetter("ts")
_DURATION = itemgetter("dur")


@dataclass
class StepRecords:
    name: str
    label: Record
    ops: list[Record] = field(default_factory=list)
    """Op labels on the step's thread, in call order."""
    api_calls: list[Record] = field(default_factory=list)
    """Launches and other CUDA calls from any thread, in call order."""
    gpu: list[Record] = field(default_factory=list)


def end(record: Record) -> float:
    return record["ts"] + record["dur"]


def correlation(record: Record) -> int | None:
    """The correlation id, which a launch shares with its GPU events."""
    try:
        return record["args"]["correlation"]
    except KeyError:
        return None


def in_order(records: Iterable[Record]) -> list[Record]:
    """Sorts by start time. Of two records that start together, the longer comes first."""
    # Two stable sorts, because a key tuple for each record sets off the garbage collector.
    return sorted(sorted(records, key=_DURATION, reverse=True), key=_START)


def enclosing(scopes: list[Record], records: list[Record]) -> Iterator[Record | None]:
    """For each record, the innermost other scope that is open on its thread when it starts.

    Both lists must be `in_order`.
    """
    stacks: dict[object, list[Record]] = defaultdict(list)
    waiting = iter(scopes)
    scope = next(waiting, None)
    for record in records:
        now = record["ts"]
        while scope is not None and scope["ts"] <= now and scope is not record:
            stacks[scope["tid"]].append(scope)
            scope = next(waiting, None)
        stack = stacks[record["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= now:
            stack.pop()
        yield stack[-1] if stack else None


def split_steps(trace: Trace) -> list[StepRecords]:
    """The labelled steps in launch order. GPU work belongs to the step that launched it, whenever it ran."""
    labels, api_calls, gpu = [], [], []
    for record in trace["traceEvents"]:
        category = record.get("cat")
        if category in GPU:
            gpu.append(record)
        elif category in API:
            api_calls.append(record)
        elif category in HOST and is_label(record["name"]):
            labels.append(record)

    labels = in_order(labels)
    names = {label["name"] for label in labels}
    op_names = set(filter(parse_op_label, names))
    steps = [
        StepRecords(name, label)
        for label in labels
        if label["name"] not in op_names and (name := parse_step_label(label["name"])) is not None
    ]
    on_host = StepWindows.on_host(steps)
    for label in labels:
        step = on_host.at(label["ts"])
        if step and label["name"] in op_names and label["tid"] == step.label["tid"]:
            step.ops.append(label)

    launched_in: dict[int | None, StepRecords | None] = {}
    for call in in_order(api_calls):
        step = launched_in[correlation(call)] = on_host.at(call["ts"])
        if step:
            step.api_calls.append(call)
    launched_in.pop(None, None)

    without_launch = []
    for record in gpu:
        number = correlation(record)
        if number not in launched_in:
            without_launch.append(record)
        elif step := launched_in[number]:
            step.gpu.append(record)

    # Work queued before the profiler started has no launch either, but it runs ahead of the first step's.
    on_gpu = StepWindows.on_gpu(steps)
    for record in without_launch:
        if step := on_gpu.at(record["ts"]):
            step.gpu.append(record)
    return steps


class StepWindows:
    """Finds the step that a moment falls in."""

    def __init__(self, windows: Iterable[tuple[float, float, StepRecords]]) -> None:
        self._windows = sorted(windows, key=lambda window: window[0])
        self._starts = [start for start, _, _ in self._windows]

    @classmethod
    def on_host(cls, steps: list[StepRecords]) -> "StepWindows":
        """A step lasts for as long as its label is open."""
        return cls((step.label["ts"], end(step.label), step) for step in steps)

    @classmethod
    def on_gpu(cls, steps: list[StepRecords]) -> "StepWindows":
        """A step lasts from its first GPU event to its last."""
        busy = (step for step in steps if step.gpu)
        return cls((min(map(_START, step.gpu)), max(map(end, step.gpu)), step) for step in busy)

    def at(self, moment: float) -> StepRecords | None:
        index = bisect_right(self._starts, moment)
        if not index:
            return None
        _, stop, step = self._windows[index - 1]
        return step if moment < stop else None
