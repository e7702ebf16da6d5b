"""Several saved runs in the terminal."""

from rich.console import Console

from layersim.report.facts import describe_origin, left_out, named_warnings, op_times, projection_notes
from layersim.report.subject import subject
from layersim.report.tables import print_line, print_table
from layersim.report.text import format_ms
from layersim.report.variants import best_layout, host_remarks, variant_table
from layersim.spec.results.side_by_side import UNCHANGED, SideBySide


def print_side_by_side(side_by_side: SideBySide, console: Console) -> None:
    runs, comparison = side_by_side.runs, side_by_side.comparison
    results, numbers = list(runs.values()), {name: f"#{number}" for number, name in enumerate(runs, 1)}
    print_line(console, subject(results), "bold")
    print_line(console, "; ".join(dict.fromkeys(map(describe_origin, results))))
    console.print()
    headers, rows = variant_table(comparison, "time ratio" if side_by_side.differences else "speedup")
    print_table(console, ("", "run", *headers[1:]), [(numbers[row[0]], *row) for row in rows])
    console.print()
    if side_by_side.ranks_layouts:
        print_line(console, best_layout(comparison), "bold")
    remarks = [] if side_by_side.differences else list(host_remarks(comparison))
    for remark in remarks:
        print_line(console, remark, "yellow")
    if remarks or side_by_side.ranks_layouts:
        console.print()
    print_table(
        console,
        ("op", *(f">{number} ms" for number in numbers.values())),
        [(op, *("-" if ms is None else format_ms(ms) for ms in times)) for op, times in op_times(results).items()],
    )
    console.print()
    if changes := side_by_side.changes:
        print_table(console, ("differs", *numbers.values()), changes)
    else:
        print_line(console, UNCHANGED)
    console.print()
    for warning in (*side_by_side.warnings, *named_warnings(list(runs.items()))):
        print_line(console, f"warning: {warning}", "yellow")
    for note in projection_notes(results):
        print_line(console, f"note: {note}", "dim")
    print_line(console, "The runs were made apart, so small differences may be noise.", "dim")
    print_line(console, f"left out: {left_out(results[0])}", "dim")
