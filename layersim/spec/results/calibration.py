"""What `calibrate` answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    gpu: str
    store: str
    planned: tuple[str, ...]
    """The points to measure, most useful first."""
    samples: int
    """The op times that they add."""
    beyond_budget: int
    compile_s: float
    """Expected, with cold compile caches."""
    timing_s: float
    measured: int = 0
    failures: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    links: str | None = None
    """The link table that was measured under torchrun."""
