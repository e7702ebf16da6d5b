"""The report that `layersim run` prints."""

from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from layersim.report.facts import (
    UNSURE,
    describe_split,
    describe_step,
    describe_versions,
    headline_facts,
    host_advice,
    left_out,
    other_facts,
    projection_notes,
)
from layersim.report.phases import by_op
from layersim.report.tables import MAX_WIDTH
from layersim.report.text import clip, format_count, format_ms, format_ratio, format_share, kernel_name, printable
from layersim.spec.request.training import PHASES
from layersim.spec.results.descriptions import describe_work
from layersim.spec.results.step import OpRow, Result

_KEY_WIDTH = 10
_MIN_NAME_WIDTH = 7
_NUMBERS = ("calls", "ms", "share", "roofline")


def print_result(result: Result, console: Console, kernels: bool = False) -> None:
    """Print the headline, the ops by share (with `kernels`, each op's kernels too) and the small print."""
    width = min(console.width, MAX_WIDTH)
    lines = [line for text in _headline(result) for line in text.wrap(console, width)]
    lines += [line for text in host_advice(result) for line in Text(text, "yellow").wrap(console, width)]
    for key, value in (*headline_facts(result), *other_facts(result)):
        lines += _keyed(key, value, console, width)
    lines += [Text(), *_table(result, kernels, width), Text()]
    for key, value in _small_print(result):
        lines += _keyed(key, value, console, width, "yellow" if key == "warning" else "dim")
    for line in lines:
        line.rstrip()
        # Soft wrapping never crops, so a very narrow terminal folds a row rather than losing digits.
        console.print(line, soft_wrap=True)


def _headline(result: Result) -> Iterator[Text]:
    parts = [result.dtype, describe_work(result)]
    if not result.control:
        chunks = f"chunks of {result.chunk:,}" if result.chunk else "unchunked"
        parts = [describe_split(result), *parts, *([] if result.training else [chunks])]
    yield Text.assemble((printable(result.model), "bold"), ": ", printable(", ".join(parts)))
    yield Text(describe_step(result), style="bold")


def _small_print(result: Result) -> Iterator[tuple[str, str]]:
    if result.versions:
        yield "versions", describe_versions(result.versions.items())
    for note in (*result.notes, *projection_notes([result])):
        yield "note", note
    for warning in result.warnings:
        yield "warning", warning
    yield "left out", left_out(result)


def _keyed(key: str, value: str, console: Console, width: int, style: str = "") -> list[Text]:
    """`key  value`, with long values wrapped under themselves."""
    text = Text(printable(value), style=style)
    text.highlight_words(["DOES NOT FIT", "upper bound"], "bold yellow")
    return [
        Text.assemble(((key if index == 0 else "").ljust(_KEY_WIDTH), style or "dim"), line)
        for index, line in enumerate(text.wrap(console, max(width - _KEY_WIDTH, 20)))
    ]


def _table(result: Result, kernels: bool, width: int) -> Iterator[Text]:
    """Rich's tables are not used, because a kernel's name must span several columns."""
    lines = by_op(result.ops) if result.training else [(row, {}) for row in result.ops]
    lines.sort(key=lambda line: -line[0].ms)
    ops = [row for row, _ in lines]
    names = ["op", "block", "backend"]
    figures = list(_NUMBERS if any(row.roofline_ms for row in ops) else _NUMBERS[:-1])
    if result.training:
        figures = [*(["calls"] if kernels else []), *result.phases_ms, "ms", "share"]
    elif len({row.phase for row in ops}) > 1:
        names.append("phase")
    if len(sources := {row.source for row in ops}) > 1 or sources & UNSURE.keys():
        figures.append("source")

    total_ms = result.total_ms
    rows = [({column: column for column in names + figures}, "bold")]
    for op, phases in lines:
        rows.append((_op_cells(op, total_ms) | {phase: format_ms(ms) for phase, ms in phases.items()}, ""))
        for kernel in sorted(op.kernels if kernels else (), key=lambda kernel: -kernel.ms):
            cells = _time_cells(kernel.calls, kernel.ms, total_ms)
            rows.append(({"kernel": printable(kernel_name(kernel.name)), **cells}, "dim"))

    widths = {column: max(cell_len(cells.get(column, "")) for cells, _ in rows) for column in names + figures}
    gap = " " * (2 if sum(widths.values()) + 2 * (len(widths) - 1) <= width else 1)
    room = width - sum(widths[column] + len(gap) for column in figures)

    def names_width() -> int:
        return sum(widths[column] for column in names) + len(gap) * (len(names) - 1)

    while names_width() > room and widths[widest := max(names, key=widths.__getitem__)] > _MIN_NAME_WIDTH:
        widths[widest] -= 1
    longest_kernel = max(cell_len(cells.get("kernel", "")) for cells, _ in rows)
    left_width = max(names_width(), min(room, longest_kernel + 2))

    for cells, style in rows:
        if "kernel" in cells:
            left = "  " + clip(cells["kernel"], left_width - 2)
        else:
            left = gap.join(set_cell_size(clip(cells[name], widths[name]), widths[name]) for name in names)
        right = (
            (str.rjust if column in (*_NUMBERS, *PHASES) else str.ljust)(cells.get(column, ""), widths[column])
            for column in figures
        )
        yield Text(gap.join([set_cell_size(left, left_width), *right]), style=style)


def _op_cells(op: OpRow, total_ms: float) -> dict[str, str]:
    title = op.op if op.dtype == "bf16" else f"{op.op} fp8"
    names = {"op": title, "block": op.block, "backend": op.backend, "phase": op.phase, "source": op.source}
    return {
        **{column: printable(name) for column, name in names.items()},
        **_time_cells(op.calls, op.ms, total_ms),
        "roofline": format_ratio(op.ms / op.roofline_ms) if op.roofline_ms and op.ms else "-",
    }


def _time_cells(calls: float, ms: float, total_ms: float) -> dict[str, str]:
    return {"calls": format_count(calls), "ms": format_ms(ms), "share": format_share(ms, total_ms)}
