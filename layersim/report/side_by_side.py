"""Several saved runs in the terminal."""

from rich.console import Console

from layersim.report.facts import left_out, named_warnings, op_times, remarks
from layersim.report.subject import subject
from layersim.report.tables import print_line, print_table
from layersim.report.text import format_ms, gpu_name
from layersim.spec.result import Result
from layersim.spec.side_by_side import UNCHANGED, SideBySide


def print_side_by_side(side_by_side: SideBySide, console: Console) -> None:
    runs = side_by_side.runs
    results = list(runs.values())
    print_line(console, subject(results), "bold")
    console.print()
    ratio = ">time ratio" if side_by_side.differences else ">speedup"
    print_table(
        console,
        (">#", "run", ">TP", "dtype", "source", ">model ms", ">tokens/s", ratio, ""),
        [_cells(number, name, result, side_by_side) for number, (name, result) in enumerate(runs.items(), 1)],
    )
    console.print()
    print_table(
        console,
        ("op", *(f">#{number} ms" for number in range(1, len(runs) + 1))),
        [(op, *("-" if ms is None else format_ms(ms) for ms in times)) for op, times in op_times(results).items()],
    )
    console.print()
    if changes := side_by_side.changes:
        print_table(
            console,
            ("differs", *(f"#{number}" for number in range(1, len(runs) + 1))),
            [(key, *(value or "-" for value in values)) for key, values in changes.items()],
        )
    else:
        print_line(console, UNCHANGED)
    console.print()
    for warning in (*side_by_side.warnings, *named_warnings(list(runs.items()))):
        print_line(console, f"warning: {warning}", "yellow")
    print_line(console, "The runs were made apart, so small differences may be noise.", "dim")
    print_line(console, f"left out: {left_out(results[0])}", "dim")


def _cells(number: int, name: str, result: Result, side_by_side: SideBySide) -> tuple[str, ...]:
    return (
        str(number),
        name,
        str(result.tp),
        result.dtype,
        f"{result.source}, {gpu_name(result.gpu)}",
        format_ms(result.total_ms),
        f"{result.tokens_per_s:,.0f}",
        f"{side_by_side.speedup(result):.3f}x",
        remarks(result, number == 1),
    )
