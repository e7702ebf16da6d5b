"""What a worker is asked to time, and what it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from layersim.backends.selection import Choice
from layersim.ops import OPS
from layersim.planning.plan import Plan
from layersim.spec.calls import Footprint
from layersim.spec.cards import Card
from layersim.spec.engines import Engine
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow, Load

AlternativeBackends = Mapping[int, tuple[str, ...]]
"""For some calls of a step, by position, the other backends to time on copies of the call's inputs."""

LONG_RUN_S, LONG_RUN_CALLS = 2.0, 20_000
"""At its power limit a card's clock dips about once a second, so a profile this long holds two dips."""
LIMIT_CALL_MS = 0.035
"""A step can reach the power limit if the mean roofline time of its calls is above this."""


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
class StepSettings:
    """The gates and routing of one profiled step, and the alternative backends that are timed in it."""

    values: Values
    alternatives: AlternativeBackends = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    plan: Plan
    values: Values
    card: Card
    choice: Choice
    extra_steps: tuple[StepSettings, ...] = ()
    """These follow the usual steps, to time alternative backends under the same load."""
    trace: Path | None = None
    pace: Pace = Pace()
    lock_file: Path | None = None
    """The file of the `GpuLock`, if several workers share the GPU."""
    may_replay: bool = False
    """Whether the step may run as a CUDA graph if this host is slow. The caller must then expect `NotReplayable`."""
    engine: Engine | None = None
    """The engine whose host time sets the pause between steps. Without one, they run as fast as this host can."""

    @property
    def roofline_ms(self) -> float:
        """The roofline time of the built layers, not scaled to the whole model."""
        return sum(OPS[call.op].roofline_ms(call.shape, self.card) for call in self.plan.calls)

    @property
    def can_throttle(self) -> bool:
        return not self.card.is_cpu and self.roofline_ms / len(self.plan.calls) > LIMIT_CALL_MS

    def under_load(self) -> "Job":
        """Lengthens the profile if the step can reach the power limit. Use it for a step that keeps the GPU busy."""
        long_run = replace(self.pace, profile_s=LONG_RUN_S, most_calls=LONG_RUN_CALLS)
        return replace(self, pace=long_run) if self.can_throttle else self

    def profiled_steps(self, step_s: float) -> int:
        return max(1, min(math.ceil(self.pace.profile_s / step_s), self.pace.most_calls // len(self.plan.calls)))


@dataclass(frozen=True)
class Timing:
    """One backend's kernels and memory for the call at `position` in the plan."""

    position: int
    backend: str
    values: Values
    kernels: tuple[KernelRow, ...]
    footprint: Footprint
    clock_mhz: float | None

    @property
    def ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)


@dataclass(frozen=True)
class Measurement:
    calls: tuple[Timing, ...]
    """The chosen backends' timings, in the order of the plan's calls."""
    unattributed: tuple[KernelRow, ...]
    load: Load
    wall_ms: float
    activation_bytes: int | None = None
    allocated_bytes: int | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rested: tuple[Timing, ...] = ()
    alternatives: tuple[Timing, ...] = ()
    failures: tuple[str, ...] = ()
    """The reason for each alternative backend that has no timing."""
    graph_ms: float | None = None
    """The wall time of the step as a CUDA graph, if `calls` were timed in one."""
    shared_gpu: bool = False
    """Whether another process was busy on the GPU when the job began."""
    period_ms: float | None = None
    """The time between the starts of the profiled steps, where that is not `wall_ms`."""
    usual_clock_mhz: float | None = None
    """In a long run, the median of the steps' clocks. `load` has their mean."""
