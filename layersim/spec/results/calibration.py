"""What `calibrate` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Calibration:
    gpu: str
    store: str
    planned: tuple[str, ...]
    """The points to measure, most useful first."""
    samples: int
    """The number of op times that these points add to the store."""
    beyond_budget: int
    compile_s: float
    """The expected time to compile, with empty compile caches."""
    timing_s: float
    measured: int = 0
    failures: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    links: str | None = None
    """The link table that was measured under torchrun."""
