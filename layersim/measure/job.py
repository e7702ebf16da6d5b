"""What a worker is asked to time, and what it answers."""

import math
from dataclasses import dataclass
from pathlib import Path

from layersim.backends.selection import Choice
from layersim.blocks.plan import Plan
from layersim.measure.runners import Shadows
from layersim.ops import OPS
from layersim.spec.cards import Card
from layersim.spec.engines import Engine
from layersim.spec.result import KernelRow, Load
from layersim.spec.values import Values

DIP_S = 0.25
"""How long the clock of a card at its power limit stays down, about once a second."""
LIMIT_CALL_MS = 0.075
"""The mean roofline time of a call from which a prefill can reach the power limit."""


@dataclass(frozen=True)
class Pace:
    settle_s: float = 0.3
    """How long the step loops before it is profiled. The power limit sets the clock within half of this."""
    profile_s: float = 0.55
    """Over twice as long as a dip in the clock, so that most profiled steps lie outside one."""
    most_calls: int = 2000
    """Bounds a profile that need not outlast a dip, since reading a trace takes longer than recording it."""
    warmed: bool = False
    """Whether this process has run these calls before, so that first-call costs are already paid."""
    rest_s: float = 0.0
    """If above 0, one more step is timed after this long a pause, at the card's full clock."""


@dataclass(frozen=True)
class Extra:
    """One more step under the job's load, for the sake of its shadows."""

    values: Values
    shadows: Shadows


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
    def call_ms(self) -> float:
        """The mean of the calls' roofline times."""
        return self.roofline_ms / len(self.plan.calls)

    @property
    def outlasts_dips(self) -> bool:
        """Whether this is a prefill that can meet a dip, and whose pace leaves most of its steps outside one."""
        if self.card.is_cpu or self.plan.training:
            return False
        return self.call_ms > LIMIT_CALL_MS and self.pace.profile_s > 2 * DIP_S

    def profiled_steps(self, step_s: float) -> int:
        steps = math.ceil(self.pace.profile_s / step_s)
        return max(1, steps if self.outlasts_dips else min(steps, self.pace.most_calls // len(self.plan.calls)))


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
    shadows: tuple[Timing, ...]
    unattributed: tuple[KernelRow, ...]
    load: Load
    wall_ms: float
    activation_bytes: int | None
    allocated_bytes: int | None
    failures: tuple[str, ...]
    """Why shadows are missing."""
    notes: tuple[str, ...]
    """What backends say about how they ran."""
    warnings: tuple[str, ...]
    graph_ms: float | None = None
    """The wall time of the step as a CUDA graph, if `calls` were timed in one."""
    shared_gpu: bool = False
    """Whether another process was busy on the GPU when the job began."""
