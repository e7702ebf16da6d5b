"""What `compare` and `tune` return."""

from dataclasses import dataclass
from typing import Any

from layersim.spec.results.answer import Answer, plain
from layersim.spec.results.step import Result, RowSource


@dataclass(frozen=True)
class Variant:
    """Speedups are over the baseline, the first variant that ran. One that failed has only its `error`."""

    name: str
    result: Result | None = None
    error: str | None = None
    op_ms: float | None = None
    """The time of the ops being compared; it and the next two are None when whole setups are compared."""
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
    named: bool = True
    """False for the preset's own backends, which `compare` adds as the baseline if there is no list."""

    @property
    def assumed(self) -> bool:
        """Whether it is a what-if. One that assumes a slowdown is no `upper_bound`."""
        return bool(self.result and self.result.what_if)

    def to_dict(self) -> dict[str, Any]:
        """The long `result` comes last, after the figures that a reader looks for."""
        own = {name: value for name, value in vars(self).items() if name != "result"}
        return plain(own | {"total_ms": self.result and self.result.total_ms, "result": self.result})


@dataclass(frozen=True)
class Comparison(Answer):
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
    def failed(self) -> list[Variant]:
        """The variants that the user named and that could not run."""
        return [variant for variant in self.variants if variant.error and variant.named]

    @property
    def compares_layouts(self) -> bool:
        return len({(result.gpus, result.tp, result.dp, result.cp) for _, result in self.ran}) > 1

    @property
    def ranked(self) -> list[tuple[Variant, Result]]:
        """Sorted by tokens/s per GPU, best first. What-ifs come after real variants, and those that do not fit last."""
        return sorted(self.ran, key=lambda run: (run[1].fits is False, run[0].assumed, -run[1].tokens_per_s_per_gpu))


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
class Tuning(Answer):
    backends: dict[str, str]
    """The backend of each op in the new preset."""
    ranking: tuple[OpRanking, ...]
    comparison: Comparison
    """Compares the whole step with the old backends and with the new ones."""
    path: str | None

    def json_keys(self) -> tuple[str, ...]:
        return "backends", "path"
