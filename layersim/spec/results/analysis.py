"""What `analyze` returns."""

from dataclasses import dataclass

from layersim.spec.results.step import OpRow, Totals, WhatIf

UNKNOWN = "unknown"


@dataclass(frozen=True)
class OpPair:
    """An op's time in the trace and in the simulation. A time is None if that side has no such op."""

    op: str
    phase: str
    trace_ms: float | None
    simulated_ms: float | None


@dataclass(frozen=True)
class Against:
    """The trace's recorded times, before any what-if, beside a simulation's."""

    simulation: str
    trace_ms: float
    simulated_ms: float
    ops: tuple[OpPair, ...]


@dataclass(frozen=True)
class Analysis(Totals):
    trace: str
    gpu: str | None
    steps: int | None
    """The number of steps that the trace marks; None if it marks none."""
    divided_by: int
    """Times and counts are those of the whole trace, divided by this number."""
    labelled: bool
    launches: int
    elapsed_ms: float
    """From the start of the first GPU event to the end of the last."""
    ops: tuple[OpRow, ...]
    """A row's `calls` counts GPU events, since a trace need not show where one call of an op ends."""
    what_if: WhatIf | None = None
    against: Against | None = None
    warnings: tuple[str, ...] = ()

    @property
    def unknown_ms(self) -> float:
        return sum((row.ms for row in self.ops if row.op == UNKNOWN), 0.0)

    def json_keys(self) -> tuple[str, ...]:
        return "compute_ms", "comm_ms", "total_ms", "unknown_ms"
