"""A sweep's times as pictures: a curve for each entry of the last axis, and a panel for each choice of the others."""

import io
import math
import warnings
from collections.abc import Iterator

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from layersim.report.sweep import heading
from layersim.report.text import clip, printable
from layersim.spec.sweep import Sweep, SweepRow

PANELS_PER_PAGE, MOST_PAGES, MOST_TICKS = 18, 8, 24
MARKERS = "osD^vPX"


def pages(sweep: Sweep, image_format: str) -> Iterator[bytes]:
    timed, last = [row for row in sweep.rows if row.ms], sweep.axes[-1]
    x = sweep.x or last
    panels: dict[str, list[SweepRow]] = {}
    for row in timed:
        title = ", ".join(_titled(axis, label, row) for axis, label in row.labels.items() if axis not in (x, last))
        panels.setdefault(title, []).append(row)
    series = list(dict.fromkeys(row.labels[last] for row in timed))
    items = list(panels.items())[: PANELS_PER_PAGE * MOST_PAGES]
    for start in range(0, len(items), PANELS_PER_PAGE):
        # A label is text, even with dollar signs in it or letters that the font lacks.
        with rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
            image = io.BytesIO()
            _page(sweep, items[start : start + PANELS_PER_PAGE], x, series).savefig(image, format=image_format, dpi=110)
        yield image.getvalue()


def _titled(axis: str, label: str, row: SweepRow) -> str:
    """A bare value needs its axis's name, and a label that someone wrote does not."""
    return f"{axis.rpartition('.')[2]} {label}" if axis in row.settings and axis != "model" else label


def _text(name: str, width: int) -> str:
    return clip(printable(name), width)


def _style(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "marker": MARKERS[index % len(MARKERS)]}


def _page(sweep: Sweep, panels: list[tuple[str, list[SweepRow]]], x: str, series: list[str]) -> Figure:
    columns = min(len(panels), 3 if len(panels) in (3, 5, 6, 9) else 4 if len(panels) > 4 else 2)
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(7.5, 4.4 * columns), 3.4 * lines + 0.9), layout="constrained")
    for number, (title, rows) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, number)
        _panel(axes, rows, x, sweep.axes[-1], series)
        axes.set_title(_text(title, 56))
        axes.set_ylabel("ms per call" if sweep.kind == "op" else "ms per step")
    figure.suptitle(_text(heading(sweep), 100), fontsize=11)
    handles = [Line2D([], [], **_style(index)) for index in range(len(series))]  # type: ignore[arg-type]
    names = [_text(name, 32) for name in series]
    figure.legend(handles[:18], names[:18], loc="outside lower center", ncols=min(6, len(series)), frameon=False)
    return figure


def _panel(axes: Axes, rows: list[SweepRow], x: str, last: str, series: list[str]) -> None:
    """Along the token count where that tells the entries of `x` apart; otherwise they stand side by side."""
    tokens = {row.labels[x]: row.tokens or 0 for row in rows}
    scaling = len(set(tokens.values())) == len(tokens) > 1 and all(tokens.values())
    places = tokens if scaling else {label: index for index, label in enumerate(tokens)}
    for index, name in enumerate(series):
        own = sorted((row for row in rows if row.labels[last] == name), key=lambda row: places[row.labels[x]])
        along, times_ms = [places[row.labels[x]] for row in own], [row.ms or 0 for row in own]
        axes.plot(along, times_ms, linestyle="-" if scaling else "", markersize=4, **_style(index))  # type: ignore[arg-type]
        spread_ms = [row.p20_ms or row.ms or 0 for row in own], [row.p80_ms or row.ms or 0 for row in own]
        axes.vlines(along, *spread_ms, color=_style(index)["color"])
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else "all"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ms, _: f"{ms:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    if scaling:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_formatter(NullFormatter())
    ticks = list(places)[:: math.ceil(len(places) / MOST_TICKS)]
    names = [_text(label, 24) for label in ticks]
    slanted = sum(map(len, names)) > 40
    axes.set_xticks([places[t] for t in ticks], names, rotation=60 * slanted, ha="right" if slanted else "center")
    axes.set_xlabel(_text(x, 40))
    axes.grid(alpha=0.25)
