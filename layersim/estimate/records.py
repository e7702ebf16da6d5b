"""What the store holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layersim.spec.calls import Shape
from layersim.spec.request.training import PHASES
from layersim.spec.results.step import KernelRow

SHARE_UNITS = 1000
"""A store file gives each kernel's share of a sample's time in these units."""


@dataclass(frozen=True)
class Series:
    """Identifies the kernel and settings that were timed. The samples of a series differ only in shape."""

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
    """The phase of a training step. It is empty in a prefill."""


class StoredKernels(Sequence[KernelRow]):
    """A sample's kernels, built when they are first read. An estimate reads those of very few samples."""

    __slots__ = "_later", "_launched", "_ms", "_rows"

    def __init__(self, launched: list[tuple[str, float]], later: list[int], ms: float) -> None:
        self._launched, self._later, self._ms = launched, later, ms
        self._rows: tuple[KernelRow, ...] | None = None

    @property
    def rows(self) -> tuple[KernelRow, ...]:
        if self._rows is None:
            units = max(SHARE_UNITS, sum(self._later))  # rounding can take the later shares past the whole
            shares = zip(self._launched, (units - sum(self._later), *self._later), strict=True)
            self._rows = tuple(KernelRow(name, count, self._ms * share / units) for (name, count), share in shares)
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[KernelRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self._launched)

    def __eq__(self, other: object) -> bool:
        return self.rows == other

    def __hash__(self) -> int:
        return hash(self.rows)


@dataclass(slots=True, unsafe_hash=True)
class Sample:
    """Treat it as read-only once it is loaded. Freezing the class would double the time to read the store."""

    series: Series
    shape: Shape
    ms: float
    kernels: Sequence[KernelRow]
    scratch_bytes: int
    clock_mhz: float
    """It is 0 if the clock is unknown, or if the time is not to be corrected for it."""
    calls: int
    """How often the step made this call. It is 0 for a backend that was timed only as an alternative."""
    rested_ms: float | None = None
    """The time of the same call after the card had rested, at the step's `rested_clock_mhz`."""
    saved_bytes: int = 0
    keeps: int = 0
    """`scratch_bytes`, `saved_bytes` and `keeps` make up a training call's `Footprint`."""
    projected: bool = False
    """Whether it was measured on another card and converted. Such a sample is never stored."""
    trust: float | None = None
    """In a summary, the weight of the samples that were merged into this one."""


class Totals(NamedTuple):
    """What a summary keeps in place of a step's samples."""

    busy_ms: float
    launches: float
    demand: Sequence[float]
    """The fields of its `Demand`."""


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
    """The median clock of a run that was long enough to include the clock's dips. `clock_mhz` is the mean."""
    totals: Totals | None = None
    """Set in a summary, which leaves out most of `samples`."""

    @property
    def busy_ms(self) -> float:
        return self.totals.busy_ms if self.totals else sum(each.calls * each.ms for each in self.samples)

    @property
    def launches(self) -> float:
        if self.totals:
            return self.totals.launches
        return sum(sample.calls * kernel.calls for sample in self.samples for kernel in sample.kernels)

    @property
    def mode(self) -> str:
        """Outside training, a sample's phase is its mode's name, and a prefill's is empty."""
        phase = self.samples[0].series.phase if self.samples else ""
        return "train" if phase in PHASES else phase or "prefill"
