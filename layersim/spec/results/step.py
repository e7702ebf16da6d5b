"""What a run returns. `Result.to_dict()` is the JSON that scripts rely on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.training import PHASES, PIPELINE
from layersim.spec.results.answer import Answer
from layersim.spec.results.modes import Control, Decoded, ModeRecord, Served, Trained, TrainingOptions

UNATTRIBUTED = "unattributed"
IMBALANCE = "imbalance"
"""The op of the row in which an `ep` rank waits for the busiest one."""

RowSource = Literal["measured", "interpolated", "projected", "extrapolated"]
"""Where a row's time comes from, ordered from the most certain source to the least certain."""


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
    """In an FP8 model, an op of one block can have two rows: one for its FP8 calls and one for its bf16 calls."""
    flops: float | None = None
    moved_bytes: float | None = None
    """`flops` and `moved_bytes` are totals over all the calls. `roofline_ms` is computed from them."""
    overlapped_ms: float = 0.0
    """For calls on a side stream, the part of their time that other calls hide. `ms` is the rest."""


@dataclass(frozen=True)
class Memory:
    """The memory of one rank of the whole model, in GiB. `peak` is the sum of the others."""

    weights: float
    state: float
    kv: float
    activations: float
    peak: float
    gradients: float = 0.0
    """In training, the gradients that exist when memory peaks."""
    optimizer: float = 0.0


@dataclass(frozen=True)
class PipelineStage:
    layers: int
    """The first stage also holds the embedding, and the last one the head."""
    memory_gib: Memory


@dataclass(frozen=True)
class Load:
    """The card's clock and power. A step that reaches the power limit lowers the clock for every kernel."""

    clock_mhz: float | None = None
    power_w: float | None = None


@dataclass(frozen=True)
class WhatIf:
    """The result assumes other times for `ops`. Nothing else is changed, so a gain is an upper bound."""

    ops: dict[str, str]
    baseline_total_ms: float
    speedup: float
    upper_bound: bool = True
    """False if any of the ops is assumed to be slower than it is."""
    step_speedup: float | None = None
    """The speedup of `step_ms`. `speedup` is that of `total_ms`."""


@dataclass(frozen=True)
class Ranks:
    """A step that ran on all its ranks, under torchrun."""

    compute_ms: tuple[float, ...]
    """The compute time of each rank."""
    slowest: int
    """The rank whose rows, memory and load the result holds."""
    waiting_ms: float
    """The time that this rank waited in collectives for the other ranks. No row includes it."""


@dataclass(frozen=True)
class Host:
    """The engine's CPU time for launching the step. It is modelled, and not measured on the local machine."""

    engine: str
    launch_us: float
    launches: float
    """The launches outside CUDA graphs, including the engine's own. One from compiled code can count as a fraction."""

    @property
    def ms(self) -> float:
        return self.launches * self.launch_us / 1e3


class Totals(Answer):
    """Totals that are computed from the rows, so that the two always agree."""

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
    """The backends' remarks on the settings that they ran with."""
    warnings: tuple[str, ...] = ()
    control: Control | None = None
    """Set for a robot model. `seqlens` then has the length of each sample's prefix of image and text tokens."""
    training: Trained | None = None
    ranks: Ranks | None = None
    host: Host | None = None
    """None in a result that version 0.1 saved."""
    budget_gib: float | None = None
    """The most that `memory_gib.peak` may be under the engine; None on a CPU."""
    prefix: int = 0
    """The tokens of each sequence that were already cached. `seqlens` includes them."""
    kv_dtype: str = "bf16"
    decode: Decoded | None = None
    serving: Served | None = None
    dp: int = 1
    """The replicas. `seqlens`, the rows and the memory are those of one of them."""
    stages: tuple[PipelineStage, ...] = ()
    """Set with `--pp`. The rows are then the mean over the stages, and `memory_gib` is the fullest one's."""
    cp: int = 1
    """The ranks that share each sequence. `seqlens` has the whole sequences."""
    expert_ranks: int = 1
    """The ranks that share the experts and exchange tokens by `all2all`. It is 1 with `ep`."""
    all2all: str | None = None
    call_costs: tuple[tuple[float, tuple[KernelRow, ...]], ...] = field(default=(), compare=False, repr=False)
    """The measured time and kernels of each call of the plan, for a what-if to start from. The JSON leaves it out."""

    def __post_init__(self) -> None:
        # Older files have a training step's replicas only among its options.
        if self.training:
            object.__setattr__(self, "dp", self.training.options.dp)

    @property
    def mode_record(self) -> ModeRecord:
        return self.control or self.training or self.decode or self.serving or ModeRecord()

    @property
    def host_ms(self) -> float:
        return self.host.ms if self.host else 0.0

    @property
    def step_ms(self) -> float:
        """The longer of the GPU's time and the host's."""
        return max(self.total_ms, self.host_ms, self.mode_record.least_step_ms())

    @property
    def host_bound(self) -> bool:
        return self.host_ms == self.step_ms

    @property
    def training_options(self) -> TrainingOptions:
        """Other modes get the defaults, which are one micro-batch on one replica."""
        return self.training.options if self.training else TrainingOptions()

    @property
    def parallelism(self) -> Parallelism:
        fsdp, pp = self.training_options.fsdp, len(self.stages) or 1
        return Parallelism(self.tp, self.ep, self.dp, fsdp, pp, self.cp, self.expert_ranks, self.all2all)

    @property
    def gpus(self) -> int:
        return self.parallelism.gpus

    @property
    def tokens_per_s_per_gpu(self) -> float:
        """Unlike `tokens_per_s`, this uses `step_ms`, so it includes any wait for the host."""
        return self.tokens_per_s * self.total_ms / self.step_ms / self.gpus

    @property
    def tokens_per_s(self) -> float:
        """The rate by `total_ms`. It counts the tokens of all micro-batches and replicas.

        A prefill counts the tokens that are not cached. Decode and serving count the tokens that are generated.
        """
        # The tokens of a stream are already those of all replicas.
        batches = 1 if self.serving else self.training_options.accumulate * self.dp
        return batches * self.mode_record.tokens(self.seqlens, self.prefix) / self.total_ms * 1e3

    @property
    def samples_per_s(self) -> float:
        """A robot model's samples each second, by `step_ms`. It counts all micro-batches and replicas."""
        return self.training_options.accumulate * self.parallelism.dp * len(self.seqlens) / self.step_ms * 1e3

    @property
    def mfu(self) -> float | None:
        """The share of the card's peak arithmetic that a training step's model FLOPs use."""
        return self.mode_record.mfu(self.total_ms)

    @property
    def phases_ms(self) -> dict[str, float]:
        """The time of each phase. The times add up to `total_ms`."""
        present = (
            phase for phase in (*PHASES, PIPELINE, "prefill", "decode") if any(row.phase == phase for row in self.ops)
        )
        return {phase: math.fsum(row.ms for row in self.ops if row.phase == phase) for phase in present}

    def stages_ms(self, stages: Iterable[str]) -> dict[str, float]:
        return {stage: sum(row.ms for row in self.ops if row.block.startswith(f"{stage}.")) for stage in stages}

    def describe_workload(self) -> str:
        """Two steps did the same work if this text is the same for both."""
        parts = [self.mode_record.describe_inputs(self.mode, self.seqlens)]
        parts += [f"{', in steps' if self.serving else ' in chunks'} of {self.chunk:,}"] if self.chunk else []
        parts += [f", {self.prefix:,} of them cached"] if self.prefix and not self.decode else []
        counts = {"micro-batches": self.training_options.accumulate, "replicas": self.parallelism.dp}
        return "".join(parts + [f", {count:,} {noun}" for noun, count in counts.items() if count > 1])

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "call_costs"}

    def json_keys(self) -> tuple[str, ...]:
        times = "compute_ms", "comm_ms", "total_ms", "host_ms", "step_ms"
        return *times, "tokens_per_s", "gpus", "tokens_per_s_per_gpu", *self.mode_record.json_keys
