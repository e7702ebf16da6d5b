"""What a worker is asked to time, and what it answers."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from layersim.backends.selection import Choice
from layersim.measure.step.runners import AlternativeBackends
from layersim.ops import OPS
from layersim.planning.plan import Plan
from layersim.spec.cards import Card
from layersim.spec.engines import Engine
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow, Load

LONG_RUN_S, LONG_RUN_CALLS = 2.0, 20_000
"""At its power limit a card's clock dips about once a second, so a profile this long holds two dips."""
LIMIT_CALL_MS = 0.035
"""The mean roofline time of a call from which a step can reach the power limit."""


@dataclass(frozen=True)
class Pace:
    settle_s: float = 0.3
    """How long the step loops before it is profiled. The power limit sets the clock within half of this."""
    profile_s: float = 0.3
    most_calls: int = 2000
    """Bounds the profile, since reading a trace takes longer than recording it."""
    warmed: bool = False
    """Whether this process has run these calls before, so that first-call costs are already paid."""
    rest_s: float = 0.0
    """If above 0, one more step is timed after this long a pause, at the card's full clock."""

    @property
    def long_run(self) -> bool:
        return self.most_calls >= LONG_RUN_CALLS


@dataclass(frozen=True)
class Extra:
    """An extra step in which other backends are timed on the same inputs."""

    values: Values
    alternatives: AlternativeBackends


@dataclass(frozen=True)
class Job:
    plan: Plan
    values: Values
    card: Card
    choice: Choice
    extras: tuple[Extra, ...] = ()
    trace: Path | None = None
    pace: Pace = Pace()
    turns: Path | None = None
    """The lock file of workers that take turns on the GPU."""
    may_replay: bool = False
    """Whether a CUDA graph may stand in for a slow host. The caller must then expect `NotReplayable`."""
    engine: Engine | None = None
    """Its host sets the pause between steps. None runs them as fast as this host can."""

    @property
    def roofline_ms(self) -> float:
        """Of the calls that are run, unscaled."""
        return sum(OPS[call.op].roofline_ms(call.shape, self.card) for call in self.plan.calls)

    @property
    def can_throttle(self) -> bool:
        return not self.card.is_cpu and self.roofline_ms / len(self.plan.calls) > LIMIT_CALL_MS

    def under_load(self) -> "Job":
        """For a step that keeps the GPU busy: a long run, if it can reach the power limit."""
        long_run = replace(self.pace, profile_s=LONG_RUN_S, most_calls=LONG_RUN_CALLS)
        return replace(self, pace=long_run) if self.can_throttle else self

    def profiled_steps(self, step_s: float) -> int:
        return max(1, min(math.ceil(self.pace.profile_s / step_s), self.pace.most_calls // len(self.plan.calls)))


@dataclass(frozen=True)
class Timing:
    """One call of the plan, answered by one backend."""

    position: int
    backend: str
    values: Values
    kernels: tuple[KernelRow, ...]
    scratch_bytes: int
    clock_mhz: float | None
    saved_bytes: int = 0
    keeps: int = 0
    """With the two sizes, a training call's `Footprint`."""

    @property
    def ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)


@dataclass(frozen=True)
class Measurement:
    calls: tuple[Timing, ...]
    """The chosen backends, in the order of the plan's calls."""
    rested: tuple[Timing, ...]
    alternatives: tuple[Timing, ...]
    unattributed: tuple[KernelRow, ...]
    load: Load
    wall_ms: float
    activation_bytes: int | None
    allocated_bytes: int | None
    failures: tuple[str, ...]
    """Why alternatives are missing."""
    notes: tuple[str, ...]
    """What backends say about how they ran."""
    warnings: tuple[str, ...]
    graph_ms: float | None = None
    """The wall time of the step as a CUDA graph, if `calls` were timed in one."""
    shared_gpu: bool = False
    """Whether another process was busy on the GPU when the job began."""
    period_ms: float | None = None
    """The time between the starts of the profiled steps, where that is not `wall_ms`."""
    usual_clock_mhz: float | None = None
    """Of a long run: the median of the steps' clocks, where `load` has their mean."""
