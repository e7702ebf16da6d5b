"""Give every GPU event of a labelled step to the op call that launched it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import Literal

from layersim.spec.errors import LayersimError
from layersim.trace.labels import parse_op_label
from layersim.trace.timeline import GPU, Record, StepRecords, Trace, correlation, enclosing, end, in_order, split_steps

_KERNEL_LAUNCHES = (
    "cudaLaunchKernel",
    "cuLaunchKernel",
    "cudaLaunchCooperativeKernel",
    "cuLaunchCooperativeKernel",
    "hipLaunchKernel",
    "hipModuleLaunchKernel",
    "hipExtModuleLaunchKernel",
)


class IncompleteTrace(LayersimError):
    """The profiler lost GPU events, so any time read from the trace would be too low."""


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    ms: float
    """Its share of the busy time: where events overlap, the overlap counts for the earlier one."""
    start_us: float = field(default=0.0, compare=False)
    duration_us: float = field(default=0.0, compare=False)
    grid: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Span:
    """One op call."""

    block: str
    op: str
    events: tuple[Event, ...]


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    spans: tuple[Span, ...]
    unattributed: tuple[Event, ...]
    elapsed_ms: float = 0.0
    """From the start of its first GPU event to the end of its last, launch gaps included."""


def attribute(trace: Trace, device: Literal["cuda", "cpu"]) -> list[Step]:
    """The labelled steps in launch order; their events add up to the union of their busy intervals."""
    steps = split_steps(trace)
    if device == "cpu":
        return [_cpu_step(step) for step in steps]
    if steps and not any(record.get("cat") in GPU for record in trace["traceEvents"]):
        raise IncompleteTrace("the profiler recorded no GPU events; stop any other profiler (nsys, ncu) and run again")
    gpu = in_order(record for step in steps for record in step.gpu)
    share_ms = dict(zip(map(id, gpu), exclusive_ms(gpu), strict=True))
    return [_gpu_step(step, share_ms) for step in steps]


def kernel_ms(trace: Trace, substring: str) -> list[float]:
    """The whole duration of each kernel whose name holds `substring`, labelled or not, in time order."""
    kernels = (r for r in trace["traceEvents"] if r.get("cat") == "kernel" and substring in r["name"])
    return [record["dur"] / 1e3 for record in in_order(kernels)]


def exclusive_ms(records: list[Record]) -> Iterator[float]:
    """Each record's time without the part that overlaps earlier records. `records` must be `in_order`."""
    busy_until = -inf
    for record in records:
        start, duration = record["ts"], record["dur"]
        overlap = busy_until - start if busy_until > start else 0.0
        if overlap < duration:
            busy_until = start + duration
            yield (duration - overlap) / 1e3
        else:
            yield 0.0


def _gpu_step(step: StepRecords, share_ms: dict[int, float]) -> Step:
    lost, launched = lost_launches(step.api_calls, step.gpu)
    if lost:
        raise IncompleteTrace(
            f"the profiler lost {lost} of the {launched} kernels launched in step {step.name!r}, "
            "so its time would be too low; run again"
        )
    events: dict[int, list[Event]] = {id(label): [] for label in step.ops}
    owners = {
        correlation(call): events[id(label)]
        for call, label in zip(step.api_calls, enclosing(step.ops, step.api_calls), strict=True)
        if label is not None
    }
    owners.pop(None, None)
    unattributed: list[Event] = []
    for record in in_order(step.gpu):
        grid = str(record.get("args", {}).get("grid", ""))
        event = Event(record["name"], share_ms[id(record)], record["ts"], record["dur"], grid)
        owners.get(correlation(record), unattributed).append(event)
    spans = tuple(Span(*_block_and_op(label["name"]), tuple(events[id(label)])) for label in step.ops)
    elapsed_us = max(map(end, step.gpu)) - min(record["ts"] for record in step.gpu) if step.gpu else 0.0
    return Step(step.name, spans, tuple(unattributed), elapsed_us / 1e3)


def _cpu_step(step: StepRecords) -> Step:
    own_us = {id(label): label["dur"] for label in step.ops}
    for label, outer in zip(step.ops, enclosing(step.ops, step.ops), strict=True):
        if outer is not None:
            own_us[id(outer)] -= label["dur"]
    spans = tuple(Span(*_block_and_op(label["name"]), (Event("cpu", own_us[id(label)] / 1e3),)) for label in step.ops)
    return Step(step.name, spans, ())


@cache
def _block_and_op(label: str) -> tuple[str, str]:
    parsed = parse_op_label(label)
    assert parsed is not None
    return parsed


def lost_launches(api_calls: list[Record], gpu: list[Record]) -> tuple[int, int]:
    """Counts the kernel launches that have no GPU event, and all kernel launches."""
    ran = set(map(correlation, gpu))
    launches = [call for call in api_calls if call["name"].startswith(_KERNEL_LAUNCHES)]
    if ran.issuperset(map(correlation, launches)):
        return 0, len(launches)
    # A runtime launch and the driver launch inside it are one kernel, which may carry either's number.
    found: dict[int, bool] = {}
    for launch, outer in zip(launches, enclosing(launches, launches), strict=True):
        nested = outer is not None and launch["ts"] + launch["dur"] / 2 < end(outer)
        key = id(outer if nested else launch)
        found[key] = found.get(key, False) or correlation(launch) in ran
    return list(found.values()).count(False), len(found)
