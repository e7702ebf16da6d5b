"""A step's time as one bar, cut into blocks and within them into ops."""

from collections import defaultdict
from collections.abc import Sequence

from layersim.report.html.markup import Markup, percent, tag
from layersim.report.html.palette import Palette
from layersim.report.text import format_ms, format_share
from layersim.spec.results.step import Result

Times = dict[str, dict[str, float]]
"""Milliseconds by block and op."""


def stacks(runs: Sequence[tuple[str, Result]], palette: Palette) -> Markup:
    """All bars have one scale and one order, so that a difference shows as a shift."""
    times = [_times(result) for _, result in runs]
    overall: dict[str, float] = defaultdict(float)
    for blocks in times:
        for block, ops in blocks.items():
            overall[block] += sum(ops.values())
    longest_ms = max(result.total_ms for _, result in runs)
    bars = []
    for (name, result), blocks in zip(runs, times, strict=True):
        ordered = sorted(blocks, key=lambda block: -overall[block])
        parts = (_block(block, blocks[block], result.total_ms, palette) for block in ordered)
        bars += [
            tag("p", tag("b", name), f" {format_ms(result.total_ms)} ms", class_="bar-name"),
            tag("div", parts, class_="bar", style=f"width:{percent(result.total_ms / longest_ms)}"),
        ]
    return tag("figure", bars, palette.legend())


def _times(result: Result) -> Times:
    times: Times = defaultdict(lambda: defaultdict(float))
    for row in result.ops:
        if row.ms:
            times[row.block][row.op] += row.ms
    return times


def _block(block: str, ops: dict[str, float], total_ms: float, palette: Palette) -> Markup:
    def title(name: str, ms: float) -> str:
        return f"{name}: {format_ms(ms)} ms, {format_share(ms, total_ms)}"

    block_ms = sum(ops.values())
    pieces = (
        tag(
            "div",
            _label(op),
            class_=f"piece {palette.style(op)}",
            style=f"width:{percent(ops[op] / block_ms)}",
            title=title(f"{op} in {block}", ops[op]),
        )
        for op in sorted(ops, key=palette.names.index)
    )
    return tag(
        "div",
        tag("div", pieces, class_="pieces"),
        tag("div", _label(block), _label(format_ms(block_ms)), class_="block-name", title=title(block, block_ms)),
        class_="block",
        style=f"width:{percent(block_ms / total_ms)}",
    )


def _label(text: str) -> Markup:
    """The style sheet shows a label only where the whole of it fits."""
    return tag("span", text)
