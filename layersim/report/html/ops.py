"""The tables of ops: one step's ops with their kernels, and the ops' times in several steps."""

from collections.abc import Sequence

from layersim.report.facts import op_times
from layersim.report.html.markup import Markup, tag
from layersim.report.html.palette import Palette
from layersim.report.html.table import Cell, Row, table
from layersim.report.modes import Runs
from layersim.report.text import Number, format_count, format_ms, format_ratio, format_share, kernel_name, number
from layersim.spec.results.step import KernelRow, OpRow, Result

_HEADERS = ("op", "block", ">ms", ">share", ">calls", "backend", "phase", "dtype", ">over roofline", ">± ms", "source")


def op_table(result: Result, palette: Palette) -> Markup:
    phases, dtypes = (len({getattr(row, field) for row in result.ops}) > 1 for field in ("phase", "dtype"))

    def times(item: OpRow | KernelRow) -> tuple[str, ...]:
        share = Number(format_share(item.ms, result.total_ms), item.ms)
        return number(item.ms, format_ms), share, number(item.calls, format_count)

    def kernel_row(kernel: KernelRow) -> Row:
        name = Cell(kernel_name(kernel.name), title=kernel.name, span=2, style="kernel")
        return Row([name, *times(kernel), Cell("", span=len(_HEADERS) - 5)])

    def op_row(row: OpRow) -> Row:
        cells: tuple[Cell | str, ...] = (
            Cell((palette.swatch(row.op), row.op), style="op"),
            row.block,
            *times(row),
            row.backend,
            row.phase if phases else "",
            row.dtype if dtypes else "",
            number(row.ms / row.roofline_ms if row.roofline_ms and row.ms else None, format_ratio),
            number(row.error_ms, format_ms),
            Cell(tag("span", row.source, class_=f"source {row.source}")),
        )
        return Row(cells, [kernel_row(kernel) for kernel in sorted(row.kernels, key=lambda kernel: -kernel.ms)])

    return table(_HEADERS, [op_row(row) for row in sorted(result.ops, key=lambda row: -row.ms)], sorted_by=">ms")


def difference_table(runs: Runs, palette: Palette, compared: Sequence[str]) -> Markup | None:
    """The ops whose times differ, largest difference first. Returns None if only the compared op differs."""
    times = op_times([result for _, result in runs])
    spreads = {op: max(ms or 0 for ms in each) - min(ms or 0 for ms in each) for op, each in times.items()}
    differing = [op for op in times if format_ms(spreads[op]) != format_ms(0)]
    if differing in ([], list(compared[:1])):
        return None
    rows = [
        Row([Cell((palette.swatch(op), op)), *(number(ms, format_ms) for ms in (*times[op], spreads[op]))])
        for op in sorted(differing, key=lambda op: -spreads[op])
    ]
    return table(("op", *(f">{name}" for name, _ in runs), ">spread"), rows, sorted_by=">spread")
