"""What the parts of a sweep's page call its axes, points and times."""

from collections.abc import Sequence
from dataclasses import dataclass

from layersim.report.text import format_ms
from layersim.spec.sweep import Sweep, SweepRow

SHORT_MS = 0.1
"""Below this, milliseconds would show fewer than three digits."""


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float
    per: str

    @property
    def title(self) -> str:
        return f"{self.name} per {self.per}"

    def format(self, ms: float) -> str:
        return format_ms(ms * self.scale)


def time_unit(sweep: Sweep) -> Unit:
    per = "call" if sweep.kind == "op" else "step"
    return Unit("µs", 1e3, per) if any(row.ms and row.ms < SHORT_MS for row in sweep.rows) else Unit("ms", 1, per)


def axis_name(axis: str) -> str:
    """`hidden` for `dims.hidden`. A leading `>` would make a table take the column for numbers."""
    return axis.rpartition(".")[2].lstrip(">")


def source_name(row: SweepRow) -> str:
    return "upper bound" if row.upper_bound else row.source if row.ms and row.source else row.status


def point_name(row: SweepRow, axes: Sequence[str]) -> str:
    return ", ".join(f"{axis_name(axis)} {row.labels[axis]}" for axis in axes)
