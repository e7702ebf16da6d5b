"""The roofline's SVG plot. Positions are percentages, so a plot takes any width while its text keeps its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layersim.report.html.markup import Content, Markup, percent, tag

MAX_TICKS = 6
LETTER_PX = 8
NARROW_PX = 270
"""The width of a plot on a phone. Labels that do not overlap at this width also fit any wider plot."""


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]

    def place(self, value: float) -> float:
        """The position on the logarithmic scale, from 0 at the low end to 1 at the high end."""
        return math.log(value / self.low) / math.log(self.high / self.low)


def plottable(value: float | None) -> bool:
    """Whether the value can be drawn on a logarithmic axis."""
    return value is not None and 1e-30 < value < 1e30


def log_axis(title: str, values: Sequence[float], margin: float) -> Axis:
    low, high = min(values) / margin, max(values) * margin
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for leads in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        ticks = [tick for power in powers for lead in leads if low <= (tick := lead * 10.0**power) <= high]
        if len(ticks) <= MAX_TICKS:
            break
    stride = math.ceil(len(ticks) / MAX_TICKS) or 1
    return Axis(title, low, high, [(tick, tick_label(tick)) for tick in ticks[::stride]])


def tick_label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.3g}"


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    height_px: int

    def at(self, x: float, y: float) -> tuple[str, str]:
        return percent(self.x.place(x)), percent(1 - self.y.place(y))

    def line(self, start: tuple[float, float], end: tuple[float, float], style: str) -> Markup:
        (x1, y1), (x2, y2) = self.at(*start), self.at(*end)
        return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_=style)

    def dot(self, x: float, y: float, radius: float, style: str, title: str) -> Markup:
        cx, cy = self.at(x, y)
        return tag("circle", tag("title", title), cx=cx, cy=cy, r=f"{radius:.1f}", class_=style)

    def text(self, x: float, y: float, text: str, style: str, dx: float = 0, dy: float = 0) -> Markup:
        left, top = self.at(x, y)
        return tag("text", text, x=left, y=top, dx=f"{dx:.0f}", dy=f"{dy:.0f}", class_=style)

    def draw(self, description: str, *marks: Content) -> Markup:
        x, y = self.x, self.y
        left_px = max(46, 10 + LETTER_PX * max((len(label) for _, label in y.ticks), default=0))
        grid = [self.line((tick, y.low), (tick, y.high), "grid") for tick, _ in x.ticks]
        grid += [self.line((x.low, tick), (x.high, tick), "grid") for tick, _ in y.ticks]
        grid += [self.line((x.low, y.low), end, "axis") for end in ((x.high, y.low), (x.low, y.high))]
        labels = [self.text(tick, y.low, label, "tick middle", dy=16) for tick, label in x.ticks]
        labels += [self.text(x.low, tick, label, "tick end", dx=-6, dy=4) for tick, label in y.ticks]
        labels += [
            tag("text", x.title, x="50%", y="100%", dy=34, class_="tick middle"),
            self.text(x.low, y.high, y.title, "tick", dx=2 - left_px, dy=-12),
        ]
        svg = tag("svg", grid, labels, marks, height=self.height_px, role="img", aria_label=description)
        return tag("div", svg, class_="plot", style=f"padding-left:{left_px}px")
