"""A sweep's scaling curves: a curve for each entry of the last axis, and a panel for each choice of the others."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import inf

from layersim.report.html.document import note
from layersim.report.html.markup import Content, Markup, tag
from layersim.report.html.palette import Palette
from layersim.report.html.plot import LETTER_PX, NARROW_PX, Axis, Plot, log_axis, plottable
from layersim.report.html.sweep_names import Unit, axis_name, point_name, source_name
from layersim.report.sweep import ASSUMED
from layersim.report.text import clip
from layersim.spec.sweep import Sweep, SweepRow

MOST_PANELS = 96
_CURVE_PX, _ROW_PX, _LABEL_LETTERS = 190, 18, 16


def curves(sweep: Sweep, palette: Palette, unit: Unit) -> Content:
    last = sweep.axes[-1]
    x = _along(sweep)
    fixed = [axis for axis in sweep.axes if axis not in (x, last)]
    panels: dict[tuple[str, ...], list[SweepRow]] = {}
    for row in sweep.rows:
        panels.setdefault(tuple(row.labels[axis] for axis in fixed), []).append(row)
    timed = [rows for rows in panels.values() if any(plottable(row.ms) for row in rows)]
    if not timed:
        return note("No plot: no point has a time.")
    figures = (
        tag("figure", tag("figcaption", point_name(rows[0], fixed)), _panel(rows, x, last, palette, unit))
        for rows in timed[:MOST_PANELS]
    )
    remarks = {
        "Each panel has its own logarithmic scale.": True,
        "A whisker runs from the 20% to the 80% quantile.": any(row.p20_ms for row in sweep.rows),
        "A hollow dot is extrapolated.": any(row.source == "extrapolated" for row in sweep.rows),
        f"A ringed dot is {ASSUMED}.": any(row.upper_bound for row in sweep.rows),
        f"These are the first {MOST_PANELS} of {len(timed):,} panels; the table has all.": len(timed) > MOST_PANELS,
    }
    text = " ".join(remark for remark, applies in remarks.items() if applies)
    return note(text), palette.legend(), tag("div", figures, class_="panels")


def _along(sweep: Sweep) -> str:
    """An axis with one entry, or with names too long to stand beside a plot, gives the panels' titles instead."""
    labels = {row.labels[sweep.x] for row in sweep.rows} if sweep.x else set()
    if sweep.x and len(labels) > 1 and (max(map(len, labels)) <= _LABEL_LETTERS or _quantities(sweep.rows, sweep.x)):
        return sweep.x
    return sweep.axes[-1]


def _panel(rows: Sequence[SweepRow], x: str, last: str, palette: Palette, unit: Unit) -> Markup:
    """Curves where `x` is a quantity. Otherwise a line between entries would mean nothing, and each gets a row."""
    times = [ms * unit.scale for row in rows for ms in (row.ms, row.p20_ms, row.p80_ms) if ms and plottable(ms)]
    time_axis = log_axis(unit.title, times, margin=1.15)
    places = None if x == last else _quantities(rows, x)
    if places:
        plot = Plot(_quantity_axis(axis_name(x), places), time_axis, _CURVE_PX)
    else:
        places = {label: -index for index, label in enumerate(dict.fromkeys(row.labels[x] for row in rows))}
        ticks = [(place, clip(label, _LABEL_LETTERS)) for label, place in places.items()]
        entries = Axis(axis_name(x), 0.4 - len(places), 0.6, ticks, log=False)
        plot = Plot(time_axis, entries, _ROW_PX * (len(places) + 1))
    marks = (
        _series([row for row in rows if row.labels[last] == name], x, places, plot, palette.style(name), unit)
        for name in dict.fromkeys(row.labels[last] for row in rows)
    )
    return plot.draw(f"Time by {axis_name(x)}", marks)


def _quantities(rows: Sequence[SweepRow], x: str) -> dict[str, float] | None:
    """The token counts or else the labels themselves, if they tell the entries apart."""
    tokens = {row.labels[x]: float(row.tokens or 0) for row in rows}
    numbers = {label: float(label) if label.replace(".", "", 1).isdecimal() else 0.0 for label in tokens}
    for places in (tokens, numbers):
        if len(set(places.values())) == len(places) > 1 and all(map(plottable, places.values())):
            return places
    return None


def _quantity_axis(title: str, places: dict[str, float]) -> Axis:
    low, high = min(places.values()), max(places.values())
    margin = (high / low) ** 0.05
    ticks: list[tuple[float, str]] = []
    axis = Axis(title, low / margin, high * margin, ticks)
    free_px = -inf
    for label, place in sorted(places.items(), key=lambda item: item[1]):
        label = clip(label, _LABEL_LETTERS)
        centre_px, half_px = axis.place(place) * NARROW_PX, (len(label) + 1) * LETTER_PX / 2
        if centre_px - half_px >= free_px:
            ticks.append((place, label))
            free_px = centre_px + half_px
    return axis


def _series(
    rows: Sequence[SweepRow], x: str, places: dict[str, float], plot: Plot, colour: str, unit: Unit
) -> Iterator[Markup]:
    scaling = plot.y.log

    def at(row: SweepRow, ms: float | None) -> tuple[float, float] | None:
        if ms is None or not plottable(ms):
            return None
        place, time = places[row.labels[x]], ms * unit.scale
        return (place, time) if scaling else (time, place)

    ordered = sorted(rows, key=lambda row: places[row.labels[x]])
    # A point without a time breaks the curve, which would otherwise suggest one.
    for start, end in pairwise(at(row, row.ms) for row in ordered if scaling):
        if start and end:
            yield plot.line(start, end, f"curve {colour}")
    for row in ordered:
        if (low := at(row, row.p20_ms)) and (high := at(row, row.p80_ms)):
            yield plot.line(low, high, f"whisker {colour}")
        if row.ms and (centre := at(row, row.ms)):
            title = f"{point_name(row, list(row.labels))}: {unit.format(row.ms)} {unit.name}, {source_name(row)}"
            if row.upper_bound:
                yield plot.dot(*centre, 8, f"dot {colour} hollow", title)
            yield plot.dot(*centre, 4, f"dot {colour}" + " hollow" * (row.source == "extrapolated"), title)
