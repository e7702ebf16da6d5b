"""The reports that `layersim sweep` and `layersim bench` print."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console

from layersim.report.facts import HIDES_ANY, MARKS, UNSURE, describe_remedy, describe_versions, hidden_part
from layersim.report.tables import print_line, print_table
from layersim.report.text import (
    clip,
    counted,
    format_count,
    format_ms,
    format_ratio,
    format_speedup,
    format_whole,
    gpu_name,
    kernel_name,
    number,
    printable,
)
from layersim.spec.results.sweep import Sweep, SweepRow
from layersim.spec.scenarios.settings import text_of

K = TypeVar("K")
MOST_COLUMNS = 6
"""With more entries on the last axis, each gets a line instead."""
MOST_REMARKS = 12
MOST_KERNELS = 3
ASSUMED = "a time that a what-if assumes; all else is kept as it was, so its gain is an upper bound"
SPEEDUPS = "a speedup is over the first entry of the last axis, and a what-if's is over its own time before"


def heading(sweep: Sweep) -> str:
    if sweep.kind == "op" and sweep.source == "estimated":
        return f"{sweep.name}: in-layer estimates for {' and '.join(map(gpu_name, sweep.gpus))}"
    return f"{sweep.name}: {origin(sweep)}" if sweep.source else sweep.name


def origin(sweep: Sweep) -> str:
    """Where the times come from, as `measured on H200`."""
    how = "measured on" if sweep.source == "measured" else f"{sweep.source} for"
    where = f"{how} {' and '.join(map(gpu_name, sweep.gpus))}"
    bounds = {row.upper_bound for row in sweep.rows if row.ms}
    if bounds == {True}:
        return f"an assumed upper bound on speed, from times {where}"
    return f"{where}, with assumed upper bounds on speed" if True in bounds else where


def step_columns(sweep: Sweep) -> list[dict[str, str]]:
    """What follows each point's GPU time in a table of steps."""
    return [
        {
            ">GPU speedup": number(speedup, format_speedup),
            ">step ms": number(row.step_ms, format_ms),
            ">step speedup": number(step_speedup, format_speedup),
            ">tokens/s per GPU": number(row.tokens_per_s_per_gpu, format_whole),
            "bound": "" if row.step_ms is None else "host" if row.host_bound else "CPU" if row.gpu == "cpu" else "GPU",
        }
        for row, (speedup, step_speedup) in zip(sweep.rows, sweep.speedups(), strict=True)
    ]


def host_remarks(sweep: Sweep) -> Iterator[str]:
    """Says how many steps wait for the host, and for how many of them that hides a gain."""
    pairs = zip(sweep.rows, sweep.speedups(), strict=True)
    if not (waiting := [(row, hidden_part(*speedups)) for row, speedups in pairs if row.host_bound]):
        return
    parts = Counter(part for _, part in waiting if part)
    hidden = " and ".join(f"{part} of the GPU's gain at {count:,}" for part, count in sorted(parts.items()))
    effect = f"which hides {hidden} of them" if parts else HIDES_ANY
    rows = [row for row, part in waiting if part or not parts]
    limits_us = [row.launch_us * row.ms / row.host_ms for row in rows if row.launch_us and row.ms and row.host_ms]
    remedy = f" {describe_remedy(min(limits_us))}" if limits_us else ""
    yield f"At {counted(len(waiting), 'point')} the step waits for the host, {effect}.{remedy}"


def describe_hosts(sweep: Sweep) -> str:
    times_us = sorted({row.launch_us for row in sweep.rows if row.launch_us is not None and row.gpu != "cpu"})
    return f"step times are for --host-us {' and '.join(f'{us:g}' for us in times_us)}" if times_us else ""


def print_plan(sweep: Sweep, console: Console) -> None:
    print_line(console, f"{sweep.name}: {counted(len(sweep.rows), 'point')}", "bold")
    rows = ([*row.labels.values(), row.reason or ""] for row in sweep.rows)
    print_table(console, [*map(axis_name, sweep.axes), "cannot run"], rows)


def print_sweep(sweep: Sweep, console: Console) -> None:
    common = (f"{key} {clip(text_of(value), 200)}" for key, value in sweep.common.items() if key not in sweep.axes)
    _print_head(sweep, console, ", ".join(common))
    *others, last = sweep.axes
    series = list(dict.fromkeys(row.labels[last] for row in sweep.rows))
    cell, unit = _cells(sweep.rows)
    replayed = {
        row.source == "measured" and row.gpu != "cpu" and row.settings.get("graphs") for row in sweep.rows if row.ms
    }
    graphs = ", replayed from CUDA graphs" * (replayed == {True})
    stepped = any(row.step_ms for row in sweep.rows)
    subject = "step's work on the GPU" if sweep.kind == "model" else f"call's kernels{graphs}"
    print_line(console, SPEEDUPS if stepped else f"{unit} for each {subject}", "dim")
    if stepped:
        steps = step_columns(sweep)
        lines = [[*row.labels.values(), cell(row), *own.values()] for row, own in zip(sweep.rows, steps, strict=True)]
        print_table(console, [*map(axis_name, sweep.axes), f">GPU {unit}", *steps[0]], lines)
    elif len(series) > MOST_COLUMNS or not others:
        lines = [[*row.labels.values(), cell(row)] for row in sweep.rows]
        print_table(console, [*map(axis_name, sweep.axes), f">{unit}"], lines)
    else:
        groups = _grouped(sweep.rows, lambda row: tuple(row.labels[axis] for axis in others))
        found = {labels: {row.labels[last]: cell(row) for row in rows} for labels, rows in groups.items()}
        lines = [[*labels, *(cells.get(name, "") for name in series)] for labels, cells in found.items()]
        print_table(console, [*map(axis_name, others), *(f">{clip(printable(name), 20)}" for name in series)], lines)
    _print_foot(sweep, console)


def print_bench(sweep: Sweep, console: Console) -> None:
    _print_head(sweep, console)
    for shape, rows in _grouped(sweep.rows, lambda row: row.labels["shape"]).items():
        print_line(console, shape, "bold")
        timed = sorted((row for row in rows if row.ms), key=lambda row: row.ms or 0)
        headers = ["backend", ">kernels us", ">20% to 80%", ">wall us", ">GB/s", ">of a copy", ">over roofline"]
        if timed:
            print_table(console, [*headers, ">error"], map(_bench_line, timed))
        for row in (row for row in timed if row.gpu != "cpu"):
            print_line(console, f"{row.backend}: {_kernels(row)}", "dim")
        console.print()
    _print_foot(sweep, console, spaced=False)


def axis_name(axis: str) -> str:
    """`hidden` for `dims.hidden`. A leading `>` would make a table take the column for numbers."""
    return printable(axis.rpartition(".")[2]).lstrip(">")


def _grouped(rows: Iterable[SweepRow], key: Callable[[SweepRow], K]) -> dict[K, list[SweepRow]]:
    groups: dict[K, list[SweepRow]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _us(ms: float | None) -> str:
    return "" if ms is None else f"{ms * 1e3:,.{2 if ms < 0.01 else 1}f}"


def _mark(row: SweepRow) -> str:
    return MARKS.get(row.source or "", "")


def _cells(rows: Iterable[SweepRow]) -> tuple[Callable[[SweepRow], str], str]:
    small = any(row.ms and row.ms < 0.02 for row in rows)

    def cell(row: SweepRow) -> str:
        if row.ms is None:
            return row.status
        time = _us(row.ms) if small else format_ms(row.ms)
        return _mark(row) + time + "*" * row.upper_bound + "!" * (row.fits is False)

    return cell, "us" if small else "ms"


def _bench_line(row: SweepRow) -> list[str]:
    return [
        row.backend,
        _mark(row) + _us(row.ms),
        "" if row.p20_ms is None else f"{_us(row.p20_ms)} to {_us(row.p80_ms)}",
        _us(row.wall_ms),
        "" if row.gb_per_s is None else f"{row.gb_per_s:,.{0 if row.gb_per_s >= 100 else 2}f}",
        "" if row.share_of_copy is None else f"{row.share_of_copy:.0%}",
        "" if row.over_roofline is None else format_ratio(row.over_roofline),
        "" if row.error is None else f"{row.error:.2%}",
    ]


def _kernels(row: SweepRow) -> str:
    longest = sorted(row.kernels, key=lambda kernel: -kernel.ms)[:MOST_KERNELS]
    names = ", ".join(clip(kernel_name(kernel.name), 60) for kernel in longest)
    launches = sum(kernel.calls for kernel in row.kernels)
    more = ", ..." if len(row.kernels) > MOST_KERNELS else ""
    return f"{format_count(launches)} {'launch' if launches == 1 else 'launches'}: {names}{more}"


def _print_head(sweep: Sweep, console: Console, settings: str = "") -> None:
    print_line(console, heading(sweep), "bold")
    versions = describe_versions(sweep.versions.items())
    environment = " ".join(f"{name}={value}" for name, value in sweep.environment.items())
    for line in filter(None, (sweep.description, settings, describe_hosts(sweep), versions, environment)):
        print_line(console, line)
    console.print()


def _print_foot(sweep: Sweep, console: Console, spaced: bool = True) -> None:
    if spaced:
        console.print()
    rows = sweep.rows
    counts = Counter(map(_outcome, rows))
    print_line(console, f"{counted(len(rows), 'point')}: {', '.join(f'{n:,} {how}' for how, n in counts.items())}")
    for source in (source for source in UNSURE if any(row.source == source for row in rows)):
        print_line(console, f"{MARKS[source]} {UNSURE[source]}", "dim")
    if any(row.upper_bound for row in rows):
        print_line(console, f"* {ASSUMED}", "yellow")
    if any(row.fits is False for row in rows):
        print_line(console, "! the whole rank does not fit the card", "dim")
    if any(row.comm_ms for row in rows):
        print_line(console, "steps include communication, which is estimated from link tables", "dim")
    _print_some(console, list(host_remarks(sweep)), "yellow")
    reasons = _grouped((row for row in rows if row.reason), lambda row: (row.status == "skipped", row.reason))
    remarks = [f"{alike[0].status} ({_which(alike)}): {reason}" for (_, reason), alike in sorted(reasons.items())]
    _print_some(console, [" ".join(remark.splitlines()) for remark in remarks], "")
    own = Counter(warning for row in rows for warning in row.warnings)
    warnings = [*sweep.warnings, *(f"{text} ({counted(n, 'point')})" for text, n in own.most_common())]
    _print_some(console, [f"warning: {warning}" for warning in warnings], "yellow")
    _print_some(console, [f"note: {note}" for note in sweep.notes], "dim")
    if sweep.files:
        print_line(console, f"wrote {', '.join(sweep.files)}")


def _outcome(row: SweepRow) -> str:
    if not row.source:
        return row.status
    how = "resumed" if row.resumed else "measured" if row.source == "measured" else "estimated"
    return f"assumed from {how} times" if row.upper_bound else how


def _which(rows: list[SweepRow]) -> str:
    """The labels that the rows share."""
    shared = [label for axis, label in rows[0].labels.items() if all(row.labels[axis] == label for row in rows)]
    shared = [label for label in shared if label != rows[0].labels.get("shape")]
    if len(rows) > 1 and len(backends := dict.fromkeys(row.backend for row in rows)) > 1:
        shared.append("/".join(list(backends)[:8]))
    return ", ".join([*shared, *([counted(len(rows), "point")] if len(rows) > 1 else [])])


def _print_some(console: Console, lines: list[str], style: str) -> None:
    for line in lines[:MOST_REMARKS]:
        print_line(console, line, style)
    if len(lines) > MOST_REMARKS:
        print_line(console, f"and {len(lines) - MOST_REMARKS:,} more, which the JSON holds", style)
