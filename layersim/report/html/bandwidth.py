"""The other half of the roofline: ops whose FLOPs are not counted, against the card's bandwidth."""

from collections.abc import Sequence

from layersim.report.html.document import note
from layersim.report.html.markup import Content, percent, tag
from layersim.report.html.palette import Palette
from layersim.report.text import format_ms
from layersim.spec.cards import Card
from layersim.spec.results.step import OpRow


def only_moves_memory(row: OpRow) -> bool:
    return row.flops == 0 and row.ms > 0 and (row.moved_bytes or 0) > 0


def bandwidth(rows: Sequence[OpRow], card: Card | None, palette: Palette) -> Content:
    """A bar for each op, over all of its blocks."""
    if not rows:
        return None
    times = {op: sum(row.ms for row in rows if row.op == op) for op in dict.fromkeys(row.op for row in rows)}
    rates = {op: sum(row.moved_bytes or 0 for row in rows if row.op == op) / ms * 1e3 for op, ms in times.items()}
    full = card.peak_bytes if card else max(rates.values())
    lines = (
        (
            tag("span", op),
            tag("span", f"{format_ms(times[op])} ms", class_="number whose"),
            tag("div", tag("div", class_=palette.style(op), style=f"width:{percent(min(rates[op] / full, 1))}")),
            tag("span", f"{rates[op] / 1e9:,.0f} GB/s", class_="number"),
        )
        for op in sorted(times, key=lambda op: -times[op])
    )
    scale = f" A full bar is the card's {card.peak_bytes / 1e9:,.0f} GB/s." if card else ""
    return (
        tag("h3", "Ops that only memory bounds"),
        tag("figure", lines, class_="bandwidth"),
        note(f"The bytes that each op must move, over its time.{scale}"),
    )
