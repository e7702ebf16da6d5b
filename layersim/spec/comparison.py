"""What `compare` and `tune` answer."""

from dataclasses import dataclass, fields
from typing import Any

from layersim.spec.result import SCHEMA, Result, RowSource, plain


@dataclass(frozen=True)
class Variant:
    """Speedups are over the baseline, the first variant that ran. One that failed has only its `error`."""

    name: str
    result: Result | None = None
    error: str | None = None
    op_ms: float | None = None
    """The time of the ops being compared; None, like the next two, when whole setups are compared."""
    op_share: float | None = None
    op_speedup: float | None = None
    speedup: float | None = None
    """Of the GPU's time for the whole step, communication included."""
    step_speedup: float | None = None
    """By `step_ms`, so that a gain which the host hides does not count."""
    interval: tuple[float, float] | None = None
    tie: bool = False
    upper_bound: bool = False
    parameters: int | None = None
    """Of the whole model, when mixers are compared. A variant that failed has it too."""

    def to_dict(self) -> dict[str, Any]:
        own = {field.name: plain(getattr(self, field.name)) for field in fields(self) if field.name != "result"}
        result = self.result
        return {**own, "total_ms": result and result.total_ms, "result": result and result.to_dict()}


@dataclass(frozen=True)
class Comparison:
    ops: tuple[str, ...]
    baseline: str
    rounds: int
    """How often each variant was measured; 0 for estimates."""
    variants: tuple[Variant, ...]

    def to_dict(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "ops": list(self.ops), "baseline": self.baseline, "rounds": self.rounds}
        return {**head, "variants": [variant.to_dict() for variant in self.variants]}


@dataclass(frozen=True)
class BackendTime:
    backend: str
    ms: float
    """For all of the op's calls in the whole model."""
    source: RowSource


@dataclass(frozen=True)
class OpRanking:
    op: str
    current: str
    fastest: str
    times: tuple[BackendTime, ...]


@dataclass(frozen=True)
class Tuning:
    backends: dict[str, str]
    """The preset."""
    ranking: tuple[OpRanking, ...]
    comparison: Comparison
    """The whole step before and after."""
    path: str | None

    def to_dict(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "backends": self.backends, "path": self.path, "ranking": plain(self.ranking)}
        return {**head, "comparison": self.comparison.to_dict()}
