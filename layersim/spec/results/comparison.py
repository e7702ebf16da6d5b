"""What `compare` and `tune` answer."""

from dataclasses import dataclass, fields
from typing import Any

from layersim.spec.results.step import SCHEMA, Result, RowSource, plain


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
    """The speedup of the GPU's time for the whole step, communication included."""
    step_speedup: float | None = None
    """The speedup of `step_ms`, which leaves out a gain that the host hides."""
    interval: tuple[float, float] | None = None
    tie: bool = False
    """Whether `interval`, which is that of `speedup`, includes 1."""
    upper_bound: bool = False
    parameters: int | None = None
    """The whole model's parameter count, when mixers are compared. A variant that failed has it too."""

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

    @property
    def ran(self) -> list[tuple[Variant, Result]]:
        """The variants that have a result, starting with the baseline."""
        return [(variant, variant.result) for variant in self.variants if variant.result]

    @property
    def of_layouts(self) -> bool:
        return len({(result.gpus, result.tp) for _, result in self.ran}) > 1

    @property
    def ranked(self) -> list[tuple[Variant, Result]]:
        """By falling rate for each GPU. What is only assumed comes later, and what does not fit comes last."""
        return sorted(
            self.ran, key=lambda run: (run[1].fits is False, run[0].upper_bound, -run[1].tokens_per_s_per_gpu)
        )

    def to_dict(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "ops": list(self.ops), "baseline": self.baseline, "rounds": self.rounds}
        return {**head, "variants": [variant.to_dict() for variant in self.variants]}


@dataclass(frozen=True)
class BackendTime:
    backend: str
    ms: float
    """The time of all the op's calls in the whole model."""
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
    """The backend of each op in the new preset."""
    ranking: tuple[OpRanking, ...]
    comparison: Comparison
    """The whole step before and after."""
    path: str | None

    def to_dict(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "backends": self.backends, "path": self.path, "ranking": plain(self.ranking)}
        return {**head, "comparison": self.comparison.to_dict()}
