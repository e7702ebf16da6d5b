"""What a run returns. `Result.to_dict()` is the JSON that scripts rely on."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.training import PHASES, Training

SCHEMA = 1
UNATTRIBUTED = "unattributed"

RowSource = Literal["measured", "interpolated", "projected", "extrapolated"]
"""From the surest to the least sure."""


def least_sure(sources: Iterable[RowSource]) -> RowSource:
    return max(sources, key=get_args(RowSource).index)


@dataclass(frozen=True)
class KernelRow:
    name: str
    calls: float
    ms: float


@dataclass(frozen=True)
class OpRow:
    """All calls of one op in one named block, over the whole model and step."""

    op: str
    block: str
    backend: str
    phase: str
    calls: int
    ms: float
    source: RowSource
    roofline_ms: float | None = None
    """The least time that the card's peak arithmetic and bandwidth allow; None for collectives and CPUs."""
    collective: bool = False
    kernels: tuple[KernelRow, ...] = ()
    error_ms: float | None = None
    """For an estimate, the root mean square of the leave-one-out error near these calls."""
    dtype: str = "bf16"
    """A block of an FP8 model can have a row of one op in FP8, and another for what stays in bf16."""
    flops: float | None = None
    moved_bytes: float | None = None
    """With `flops`, what the roofline is made of, for all the calls."""


@dataclass(frozen=True)
class Memory:
    """One rank of the whole model, in GiB. `peak` is the sum of the others."""

    weights: float
    state: float
    kv: float
    activations: float
    peak: float
    gradients: float = 0.0
    """In training, those that exist at the moment of the peak."""
    optimizer: float = 0.0


@dataclass(frozen=True)
class Load:
    """How hard the card ran: a step that reaches the power limit lowers the clock for every kernel."""

    clock_mhz: float | None = None
    power_w: float | None = None


@dataclass(frozen=True)
class WhatIf:
    """The rows of `ops` hold assumed times. All else is as it was, so the gain is an upper bound."""

    ops: dict[str, str]
    baseline_total_ms: float
    speedup: float
    upper_bound: bool = True
    step_speedup: float | None = None
    """By `step_ms`, where `speedup` is by `total_ms`."""


@dataclass(frozen=True)
class Control:
    """One call of a robot model, from images to a chunk of actions."""

    views: int
    steps: int
    stages_ms: dict[str, float]
    """Each stage's part of `compute_ms`."""
    graph_ms: float | None
    """Wall time as one CUDA graph; None on a CPU."""
    hz: float | None
    """Calls a second under CUDA graphs."""
    eager_hz: float | None
    """Calls a second at `wall_ms`; None when estimated."""


@dataclass(frozen=True)
class TrainingOptions(Training):
    """As results state them, with the replicas."""

    dp: int = 1
    fsdp: bool = False

    def describe(self) -> list[str]:
        return [*super().describe(), *Parallelism(dp=self.dp, fsdp=self.fsdp).describe_replicas()]


@dataclass(frozen=True)
class Trained:
    """A training step, whose `seqlens` are those of one micro-batch of one replica."""

    options: TrainingOptions
    model_flops: float
    """One rank's: three times the forward pass of every micro-batch. Recomputing does not count."""
    peak_flops: float | None
    """The card's, per second; None on a CPU."""
    dp_traffic_ms: float = 0.0
    """All the time on the links between replicas. The rows hold only what compute does not hide."""


@dataclass(frozen=True)
class Ranks:
    """A step that ran on all its ranks, under torchrun."""

    compute_ms: tuple[float, ...]
    """Each rank's."""
    slowest: int
    """The rank whose rows, memory and load the result holds."""
    waiting_ms: float
    """What that rank spent in collectives before the last rank had arrived. It is in no row."""


@dataclass(frozen=True)
class Host:
    """The engine's side of the step, which has nothing to do with the machine that measured it."""

    engine: str
    launch_us: float
    launches: float
    """Those outside CUDA graphs, with the engine's own. A launch from compiled code can count for less than one."""

    @property
    def ms(self) -> float:
        return self.launches * self.launch_us / 1e3


class Totals:
    """The sums of a report's rows, which therefore always add up."""

    ops: tuple[OpRow, ...]

    @property
    def compute_ms(self) -> float:
        return math.fsum(row.ms for row in self.ops if not row.collective)

    @property
    def comm_ms(self) -> float:
        """The time in which only collectives ran."""
        return math.fsum(row.ms for row in self.ops if row.collective)

    @property
    def total_ms(self) -> float:
        return self.compute_ms + self.comm_ms


@dataclass(frozen=True)
class Result(Totals):
    model: str
    gpu: str
    """`h100`, `h200`, another card's name in lower case with hyphens, or `cpu`."""
    mode: str
    tp: int
    ep: bool
    dtype: str
    seqlens: tuple[int, ...]
    chunk: int | None
    gates: str | None
    """None when the model has no gated mixer, as `routing` is when it has no experts."""
    routing: str | None
    preset: str
    source: Literal["measured", "estimated"]
    layers: int
    layers_built: int
    """The layers that ran, or whose calls were recorded; their times are scaled to `layers`."""
    ops: tuple[OpRow, ...]
    launches: int
    wall_ms: float | None
    """Eager time of the compute, launch gaps included; None when estimated."""
    memory_gib: Memory
    fits: bool | None
    """Whether the whole rank fits `budget_gib`; None on a CPU."""
    versions: dict[str, str] = field(default_factory=dict)
    load: Load = Load()
    compute_range_ms: tuple[float, float] | None = None
    """For an estimate, the range of `compute_ms` that leave-one-out error gives."""
    allocated_gib: float | None = None
    """The most GPU memory that the measurement itself held; `memory_gib` is the whole rank's need."""
    what_if: WhatIf | None = None
    notes: tuple[str, ...] = ()
    """What backends say about the settings that they ran with."""
    warnings: tuple[str, ...] = ()
    control: Control | None = None
    """For a robot model, whose `seqlens` is its prefix of image and text tokens."""
    training: Trained | None = None
    ranks: Ranks | None = None
    host: Host | None = None
    """None in a result that version 0.1 saved."""
    budget_gib: float | None = None
    """The most that `memory_gib.peak` may be under the engine; None on a CPU."""

    @property
    def host_ms(self) -> float:
        return self.host.ms if self.host else 0.0

    @property
    def step_ms(self) -> float:
        """The longer of the GPU's time and the host's. A robot model's graph adds the gaps between its kernels."""
        return max(self.total_ms, self.host_ms, (self.control and self.control.graph_ms) or 0)

    @property
    def host_bound(self) -> bool:
        return self.host_ms == self.step_ms

    @property
    def training_options(self) -> TrainingOptions:
        """Outside training, the defaults: one micro-batch on one replica."""
        return self.training.options if self.training else TrainingOptions()

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.ep, self.training_options.dp, self.training_options.fsdp)

    @property
    def gpus(self) -> int:
        return self.parallelism.gpus

    @property
    def tokens_per_s_per_gpu(self) -> float:
        """By `step_ms`."""
        return self.tokens_per_s * self.total_ms / self.step_ms / self.gpus

    @property
    def tokens_per_s(self) -> float:
        """In training, of all micro-batches and replicas."""
        batches = self.training_options.accumulate * self.parallelism.dp
        return batches * sum(self.seqlens) / self.total_ms * 1e3

    @property
    def mfu(self) -> float | None:
        """The share of the card's peak arithmetic that a training step's model FLOPs use."""
        if not self.training or not self.training.peak_flops:
            return None
        return self.training.model_flops / self.training.peak_flops / self.total_ms * 1e3

    @property
    def phases_ms(self) -> dict[str, float]:
        """They add up to `total_ms`."""
        present = (phase for phase in PHASES if any(row.phase == phase for row in self.ops))
        return {phase: math.fsum(row.ms for row in self.ops if row.phase == phase) for phase in present}

    def stages_ms(self, stages: Iterable[str]) -> dict[str, float]:
        return {stage: sum(row.ms for row in self.ops if row.block.startswith(f"{stage}.")) for stage in stages}

    def to_dict(self) -> dict[str, Any]:
        totals = ["compute_ms", "comm_ms", "total_ms", "host_ms", "step_ms", "tokens_per_s", "gpus"]
        totals += ["tokens_per_s_per_gpu", *(("mfu", "phases_ms") if self.training else ())]
        return {"schema": SCHEMA, **{name: getattr(self, name) for name in totals}, **plain(self)}


def plain(value: Any) -> Any:
    """A dataclass as the dictionaries and lists that JSON gives back."""
    if hasattr(value, "__dataclass_fields__"):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value
