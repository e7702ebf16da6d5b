"""What the terminal and the page both say about a step."""

from collections import defaultdict
from collections.abc import Sequence

from layersim.report.text import format_ms
from layersim.spec.comparison import Comparison
from layersim.spec.result import Load, Ranks, Result, WhatIf

LAUNCH_BOUND = 1.15
"""Eager wall time over busy time above which the host, not the GPU, sets the pace."""
NOTABLE_SHARE = 0.02
LEFT_OUT = "decode, scheduling, sampling, trained weights"
TRAINING_LEFT_OUT = "data loading, gradient clipping, auxiliary losses, the allocator's fragmentation, trained weights"
ROBOT_LEFT_OUT = "image preprocessing, position embeddings, the sampler's update, trained weights"


def left_out(result: Result) -> str:
    return ROBOT_LEFT_OUT if result.control else TRAINING_LEFT_OUT if result.training else LEFT_OUT


def launch_bound(result: Result) -> bool:
    """Not under a what-if, whose compute time is assumed while the wall time is as measured."""
    return result.gpu != "cpu" and not result.what_if and (result.wall_ms or 0) > LAUNCH_BOUND * result.compute_ms


def comm_source(result: Result) -> str:
    return "measured between the ranks, without waiting" if result.ranks else "estimated from link tables"


def describe_split(result: Result) -> str:
    return f"TP {result.tp}" + (" with EP" if result.ep else "")


def describe_load(load: Load) -> str:
    readings = {"MHz": load.clock_mhz, "W": load.power_w}
    return ", ".join(f"{value:,.0f} {unit}" for unit, value in readings.items() if value)


def describe_gains(what_if: WhatIf) -> str:
    return ", ".join(f"{op}={gain}" for op, gain in what_if.ops.items())


def describe_ranks(ranks: Ranks) -> str:
    if len(ranks.compute_ms) < 2:
        return "1, under torchrun"
    low, high, waiting = map(format_ms, (min(ranks.compute_ms), max(ranks.compute_ms), ranks.waiting_ms))
    return (
        f"{len(ranks.compute_ms)} ran, with {low} to {high} ms of compute; this is the slowest, rank {ranks.slowest}, "
        f"which also waited {waiting} ms for others"
    )


def describe_phases(result: Result) -> str:
    phases = ", ".join(f"{phase} {format_ms(ms)} ms" for phase, ms in result.phases_ms.items())
    return phases if result.mfu is None else f"{phases}; MFU {result.mfu:.1%}"


def compared_ops(comparison: Comparison, many: str = "ops") -> str:
    return "+".join(comparison.ops) if len(comparison.ops) < 3 else many


def remarks(result: Result, baseline: bool, tie: bool = False, compared: Sequence[str] = ()) -> str:
    """What stands beside a speedup. An extrapolated row counts if it is of a compared op, or large."""
    outside = (row for row in result.ops if row.source == "extrapolated")
    marks = {
        "baseline": baseline,
        "tie": tie,
        "upper bound": result.what_if,
        "extrapolated": not result.what_if
        and any(row.op in compared or row.ms > NOTABLE_SHARE * result.total_ms for row in outside),
        "does not fit": result.fits is False,
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def named_warnings(runs: Sequence[tuple[str, Result]]) -> list[str]:
    """Each warning once, with the names of its runs unless all have it."""
    owners: dict[str, list[str]] = {}
    for name, result in runs:
        for warning in dict.fromkeys(result.warnings):
            owners.setdefault(warning, []).append(name)
    return [text if len(names) == len(runs) else f"{text} ({', '.join(names)})" for text, names in owners.items()]


def op_times(results: Sequence[Result]) -> dict[str, list[float | None]]:
    """Each op's time in each result, longest first; None where a result has no such op."""
    times: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(results))
    for index, result in enumerate(results):
        for row in result.ops:
            times[row.op][index] = (times[row.op][index] or 0) + row.ms
    return dict(sorted(times.items(), key=lambda item: -max(ms or 0 for ms in item[1])))
