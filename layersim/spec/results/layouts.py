"""What `plan` returns."""

from dataclasses import dataclass
from typing import Any, Literal

from layersim.spec.results.answer import Answer


@dataclass(frozen=True)
class Load:
    """A layout's figures at one concurrency."""

    concurrency: int
    tokens_per_s_per_gpu: float
    ttft_ms: float
    tpot_ms: float | None
    meets: bool


@dataclass(frozen=True)
class RankedLayout:
    options: dict[str, Any]
    """The keywords with which `simulate` gives these figures."""
    tokens_per_s_per_gpu: float | None = None
    """None if the layout cannot be estimated, as are the other figures."""
    meets: bool = False
    reason: str | None = None
    """Why it does not meet the target; None if it does."""
    excess: float | None = None
    """The largest ratio of a figure to its limit: of TTFT and TPOT to their targets, or of memory to its budget."""
    limit: str | None = None
    """In serving, what keeps the concurrency from being higher."""
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    step_ms: float | None = None
    """Set in training."""
    peak_gib: float | None = None
    loads: tuple[Load, ...] = ()
    """The concurrencies that were tried, lowest first."""
    warnings: tuple[str, ...] = ()
    in_unison: bool = False
    """Whether its figures need equal requests, with which replicas that share experts prefill in the same steps."""

    @property
    def order(self) -> tuple[int, float]:
        """The layouts that meet the target come first, by their rate, and then those that come closest."""
        if self.meets:
            return 0, -(self.tokens_per_s_per_gpu or 0)
        return (1, self.excess) if self.excess else (2, 0)


@dataclass(frozen=True)
class LayoutRanking(Answer):
    model: str
    gpus: int
    mode: Literal["serve", "train"]
    workload: str
    layouts: tuple[RankedLayout, ...]
    """The best comes first."""
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    """The targets, which apply to the means."""
    warnings: tuple[str, ...] = ()
    given_as: str | None = None
    """The name or the path by which the model was given."""
