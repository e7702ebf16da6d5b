"""What the store holds."""

from dataclasses import dataclass

from layersim.spec.calls import Shape
from layersim.spec.request.training import PHASES
from layersim.spec.results.step import KernelRow


@dataclass(frozen=True)
class Series:
    """Everything but the shape that a time belongs to."""

    op: str
    backend: str
    library: str
    version: str
    code: str
    """A built-in backend's revision, or a digest of the source of our own or a user's kernel."""
    dtype: str
    values: str
    """The gates for `gdn`, the routing for `moe`, and empty for other ops."""
    phase: str = ""
    """Empty in a prefill."""


@dataclass(frozen=True)
class Sample:
    series: Series
    shape: Shape
    ms: float
    kernels: tuple[KernelRow, ...]
    scratch_bytes: int
    clock_mhz: float
    """0 if unknown."""
    calls: int
    """How often the step made this call; 0 if the backend only ran beside the step's own."""
    rested_ms: float | None = None
    """The same call at the point's `rested_clock_mhz`."""
    saved_bytes: int = 0
    keeps: int = 0
    """With `scratch_bytes`, a training call's `Footprint`."""
    projected: bool = False
    """Whether it was measured on another card and converted. Such a sample is never stored."""


@dataclass(frozen=True)
class MeasuredStep:
    """One step that was measured, with the load that it put on the card."""

    subject: str
    measured_at: str
    wall_ms: float
    clock_mhz: float
    power_w: float | None
    rested_clock_mhz: float | None
    samples: tuple[Sample, ...]
    graph_ms: float | None = None
    """The wall time as a CUDA graph, for a step whose own calls were timed in one."""
    by_turns: bool = False
    """Whether other workers were busy on the host, which slows the launches that `wall_ms` includes."""
    usual_clock_mhz: float | None = None
    """Of a run that was long enough to hold the clock's dips: the median clock, where `clock_mhz` is the mean."""

    @property
    def mode(self) -> str:
        return "train" if any(sample.series.phase in PHASES for sample in self.samples[:1]) else "prefill"
