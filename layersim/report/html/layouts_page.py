"""The page of `plan`, with the frontier of its layouts."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from layersim.report import layouts
from layersim.report.html.markup import Content, document, note, section, tag
from layersim.report.html.plot import Plot, log_axis, plottable
from layersim.report.html.provenance import fact_list, fact_section
from layersim.report.html.table import table
from layersim.report.text import MS, format_gib, format_rate
from layersim.spec.results.layouts import LayoutRanking

COLOURS = 12
"""The best layouts each have a colour, and the others share grey."""
HEIGHT_PX = 380


class Point(NamedTuple):
    cost: float
    """The latency or the memory that the rate is paid for with."""
    rate: float
    place: int
    meets: bool
    chosen: bool
    title: str


def ranking_page(ranking: LayoutRanking) -> str:
    listed = table(*layouts.layout_table(ranking)), fact_list(layouts.reasons(ranking))
    return document(
        layouts.subject(ranking),
        layouts.headline(ranking),
        layouts.all_warnings(ranking),
        section("frontier", "Frontier", _plot(ranking)),
        section("layouts", "Layouts", listed),
        fact_section(layouts.facts(ranking)),
    )


def frontier(points: list[Point]) -> list[Point]:
    """The points that no other beats in both cost and rate, cheapest first."""
    found: list[Point] = []
    for point in sorted(points, key=lambda point: (point.cost, -point.rate)):
        if not found or point.rate > found[-1].rate:
            found.append(point)
    return found


def _plot(ranking: LayoutRanking) -> Content:
    points = [point for point in _points(ranking) if plottable(point.cost) and plottable(point.rate)]
    if not points:
        return note("No plot: no layout can run.")
    latency = "TPOT" if any(layout.tpot_ms for layout in ranking.layouts) else "TTFT"
    title = "peak GiB for each GPU" if ranking.mode == "train" else f"{latency} in ms"
    target_ms = ranking.tpot_ms if latency == "TPOT" else ranking.ttft_ms
    targets = [target_ms] if target_ms and plottable(target_ms) else []
    x = log_axis(title, [*targets, *(point.cost for point in points)], 1.2)
    plot = Plot(x, log_axis("tokens/s for each GPU", [point.rate for point in points], 1.3), HEIGHT_PX)
    marks = [plot.line(start[:2], end[:2], "roof") for start, end in pairwise(frontier(points))]
    for ms in targets:
        marks.append(plot.line((ms, plot.y.low), (ms, plot.y.high), "axis"))
        marks.append(plot.text(ms, plot.y.low, "target", "tick end", dx=-4, dy=-6))
    for point in reversed(points):
        dot = plot.dot(point.cost, point.rate, 7 if point.chosen else 3.5, f"dot {_colour(point.place)}", point.title)
        marks.append(tag("g", dot, opacity=None if point.meets else 0.35))
    names = {
        min(place, COLOURS): layouts.layout_name(ranking, ranking.layouts[place]) if place < COLOURS else "others"
        for place in (point.place for point in points)
    }
    legend = (tag("li", tag("i", class_=f"swatch {_colour(place)}"), name) for place, name in names.items())
    text = "The line joins the points that no other beats on both axes."
    if ranking.mode == "serve":
        text += " Each dot is a concurrency that was tried. Large ones are in the table, and pale ones miss a target."
    return tag("ul", legend, class_="legend"), plot.draw(f"Tokens/s for each GPU against {title}", marks), note(text)


def _colour(place: int) -> str:
    return f"c{place}" if place < COLOURS else "c24"


def _points(ranking: LayoutRanking) -> Iterator[Point]:
    for place, layout in enumerate(ranking.layouts):
        name, rate = layouts.layout_name(ranking, layout), layout.tokens_per_s_per_gpu
        if ranking.mode == "train" and layout.meets and layout.peak_gib and rate:
            title = f"{name}: {format_rate(rate)} tokens/s for each GPU, {format_gib(layout.peak_gib)} GiB"
            yield Point(layout.peak_gib, rate, place, True, True, title)
        for load in layout.loads:
            title = f"{name} at a concurrency of {load.concurrency:,}: {format_rate(load.tokens_per_s_per_gpu)} "
            title += f"tokens/s for each GPU, TTFT {MS.show(load.ttft_ms)}"
            title += f", TPOT {MS.show(load.tpot_ms)}" if load.tpot_ms else ""
            chosen = load.concurrency == layout.options.get("concurrency")
            yield Point(load.tpot_ms or load.ttft_ms, load.tokens_per_s_per_gpu, place, load.meets, chosen, title)
