"""What a result records about its mode, beyond the figures that every step has."""

from dataclasses import dataclass
from typing import ClassVar

from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.training import Training
from layersim.spec.request.workload import describe_seqlens


class ModeRecord:
    """The record of a prefill, which needs no fields. Each other mode is a subclass."""

    kind: ClassVar[str] = "prefill"
    """Selects the mode's class in `report/modes.py`."""
    json_keys: ClassVar[tuple[str, ...]] = ()
    """The properties of `Result` that only this mode's JSON includes."""

    def describe_inputs(self, mode: str, seqlens: tuple[int, ...]) -> str:
        return f"{mode} of {describe_seqlens(seqlens)}"

    def least_step_ms(self) -> float:
        """A lower limit on the step's time, besides the GPU's time and the host's."""
        return 0

    def mfu(self, total_ms: float) -> float | None:
        return None


@dataclass(frozen=True)
class Control(ModeRecord):
    """One call of a robot model, from images to a chunk of actions."""

    kind = "robot"

    views: int
    steps: int
    stages_ms: dict[str, float]
    """Each stage's part of `compute_ms`."""
    graph_ms: float | None
    """The wall time of the call as one CUDA graph; None on a CPU."""
    hz: float | None
    """Calls per second with CUDA graphs."""
    eager_hz: float | None
    """Calls per second at `wall_ms`; None for an estimate."""

    def describe_inputs(self, mode: str, seqlens: tuple[int, ...]) -> str:
        views, steps = (f"{n} {noun}{'s' * (n != 1)}" for n, noun in ((self.views, "view"), (self.steps, "step")))
        return f"{views}, a prefix of {sum(seqlens):,} tokens, {steps}"

    def least_step_ms(self) -> float:
        """The graph's time includes the gaps between its kernels."""
        return self.graph_ms or 0


@dataclass(frozen=True)
class TrainingOptions(Training):
    """The options of a training step, together with its data parallelism."""

    dp: int = 1
    fsdp: bool = False

    def describe(self) -> list[str]:
        return [*super().describe(), *Parallelism(dp=self.dp, fsdp=self.fsdp).describe_replicas()]


@dataclass(frozen=True)
class Trained(ModeRecord):
    """A training step. The result's `seqlens` are those of one micro-batch of one replica."""

    kind = "train"
    json_keys = ("mfu", "phases_ms")

    options: TrainingOptions
    model_flops: float
    """Three times the FLOPs of one rank's forward passes over all micro-batches. Recomputation does not count."""
    peak_flops: float | None
    """The card's peak FLOP/s; None on a CPU."""
    dp_traffic_ms: float = 0.0
    """The whole time of the traffic between replicas. The rows hold only the part that does not overlap compute."""

    def describe_inputs(self, mode: str, seqlens: tuple[int, ...]) -> str:
        return f"training on {describe_seqlens(seqlens)}"

    def mfu(self, total_ms: float) -> float | None:
        return self.model_flops / self.peak_flops / total_ms * 1e3 if self.peak_flops else None
