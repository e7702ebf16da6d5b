"""A `Mode` holds everything that differs between the kinds of step. Its defaults are those of inference."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from layersim.backends.selection import Obstacle
from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.fusing import Fuser
from layersim.blocks.network import Network
from layersim.ops.batch import Layout
from layersim.planning.dataflow import Node, trace
from layersim.planning.fusion_sites import schedule
from layersim.planning.memory import inference_memory
from layersim.planning.plan import Plan, ResidentMemory
from layersim.planning.recording import Recording, record_passes, resident_memory
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import GIB, Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import BF16_PRECISION, Precision
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import Parallelism, Rank
from layersim.spec.request.presets import Preset
from layersim.spec.request.values import Values
from layersim.spec.results.step import Memory, PipelineStage, Result

META = torch.device("meta")


@dataclass(frozen=True)
class Mode:
    name: ClassVar[str]
    """The value of `--mode`. An estimate uses only the stored steps that have the same one."""
    default_preset: ClassVar[str]
    graphed: ClassVar[bool] = False
    """Whether the whole step is deployed, and timed, as one CUDA graph."""
    keeps_clock: ClassVar[bool] = False
    """Whether a sample is used at the clock that it ran at, because its size says what load its step had."""
    all_reduce_library: ClassVar[str] = "vllm"

    # What runs.

    @property
    def phases(self) -> tuple[str, ...]:
        """The phases in which a block's op is timed, the forward pass first. The store tells modes apart by them."""
        return ("" if self.name == "prefill" else self.name,)

    def engine(self, preset: Preset) -> Engine:
        return ENGINES[preset.engine or "vllm"]

    @property
    def separate_projections(self) -> bool:
        return False

    def with_separate_projections(self, separate: bool) -> Self:
        """A preset can ask for a separate GEMM for each of q, k, v and the like. Inference always merges them."""
        return self

    def obstacle(self, other: Obstacle) -> Obstacle:
        """Adds this mode's own reasons to refuse a backend to those that `other` gives."""
        return lambda backend: other(backend) if backend.infers else "it serves only training"

    def check_backends(self, request: Request, overrides: Mapping[str, str]) -> None:
        """Refuses a named backend that no card and no installation could make usable in this mode."""

    def check_real_ranks(self, request: Request) -> None:
        """Refuses a step that cannot run under torchrun."""

    def ops(self, precision: Precision) -> type[Ops] | None:
        """The class that replaces some of the ops that the blocks call, if this mode needs one."""
        return None

    def context(self, rank: Rank, device: torch.device, values: Values, precision: Precision) -> BuildContext:
        return BuildContext(rank, device, torch.bfloat16, values, precision=precision, ops=self.ops(precision))

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> Network:
        raise NotImplementedError

    def dataflow(
        self, rank: Rank, layers: tuple[Layer, ...], seqlens: tuple[int, ...], chunk: int | None, precision: Precision
    ) -> list[Node]:
        """The calls of the forward passes before any of them are fused, each with the calls that read its results."""
        return trace(self.build(self.context(rank, META, Values(), precision), layers), seqlens, chunk)

    def build_fused(
        self, context: BuildContext, layers: tuple[Layer, ...], seqlens: tuple[int, ...], chunk: int | None
    ) -> Network:
        """Builds a model that makes the fused calls of the context's precision in a step on these sequences."""
        if fusions := context.precision.fusions:
            nodes = self.dataflow(context.rank, layers, seqlens, chunk, context.precision)
            context.intercept = Fuser(context, schedule(nodes, fusions))
        return self.build(context, layers)

    def layout(self, seqlens: tuple[int, ...]) -> Layout:
        return Layout(seqlens)

    def record(self, model: Network, seqlens: tuple[int, ...], chunk: int | None) -> Recording:
        return record_passes(model, seqlens, chunk, self.phases[0])

    def plan(
        self,
        rank: Rank,
        layers: tuple[Layer, ...],
        seqlens: tuple[int, ...],
        chunk: int | None = None,
        precision: Precision = BF16_PRECISION,
    ) -> Plan:
        model = self.build_fused(self.context(rank, META, Values(), precision), layers, seqlens, chunk)
        calls, collectives, live_bytes = self.record(model, seqlens, chunk)
        ours, whole = (Counter(name for layer in some for name in layer) for some in (layers, rank.config.layer_list()))
        built = resident_memory(model)
        scales = {name: whole[name] / ours[name] if name in ours else 1.0 for name in built}
        return Plan(
            mode=self,
            rank=rank,
            layers=layers,
            seqlens=seqlens,
            chunk=chunk,
            calls=tuple(calls),
            live_bytes=tuple(live_bytes),
            collectives=tuple(collectives),
            scales=scales,
            built=ResidentMemory.sum(built.values()),
            whole={name: ResidentMemory.sum([memory], scales[name]) for name, memory in built.items()},
            precision=precision,
        )

    # How the plan's calls add up to the step.

    @property
    def micro_batches(self) -> int:
        return 1

    def runs(self, call: Call) -> int:
        """How many times a step makes this call of the plan."""
        return 1

    def shards(self, call: Call, plan: Plan) -> float:
        """How many replicas split the call's work."""
        return 1

    def replica_messages(self, plan: Plan, phase: str, collective: str) -> dict[str, tuple[int, int]]:
        """For each block name, how many messages the replicas exchange in this collective, and their total bytes."""
        return plan.weight_messages

    def host_launches(self, plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
        """Counts the launches outside CUDA graphs. `launches` has each call's count in the whole model's step."""
        return sum(launches) + sum(map(plan.runs, plan.collectives))

    def memory(
        self, plan: Plan, engine: Engine, activation_bytes: float, footprints: Mapping[Call, Footprint]
    ) -> Memory:
        return inference_memory(plan, engine, activation_bytes)

    def stages(self, plan: Plan, footprints: Mapping[Call, Footprint]) -> tuple[PipelineStage, ...]:
        """The stages of a pipeline, each with its own memory."""
        return ()

    def add_figures(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        """Adds the figures that only this mode has."""
        return result

    def describe(self, parallelism: Parallelism) -> list[str]:
        """The parts of a stored step's name that follow its model and its workload."""
        return []

    # What a measurement builds.

    def parameter_bytes(self, plan: Plan) -> int:
        """The GPU memory that the built layers need whatever the workload."""
        return plan.built.weight_bytes

    def least_bytes(self, plan: Plan) -> int:
        """The GPU memory without which the plan cannot run."""
        return plan.built.weight_bytes + plan.built.state_bytes + plan.built.kv_bytes + max(plan.live_bytes)

    def ample_bytes(self, plan: Plan) -> int:
        """Leaves room for the copies that alternative backends work on, and for the references' fp32 temporaries."""
        cache_bytes = plan.built.state_bytes + plan.built.kv_bytes
        return plan.built.weight_bytes + 2 * cache_bytes + 3 * max(plan.live_bytes) + GIB

    def plan_to_measure(self, plan: Plan, card: Card) -> Plan:
        """The plan to run on a GPU when `--layers` is not given."""
        return plan

    def layers_warnings(self, plan: Plan, throttled: bool) -> list[str]:
        """Warns if the layers that `--layers` asked for make the measured time unreliable."""
        return []

    def fewest_layers(self, plan: Plan) -> tuple[Layer, ...]:
        """The fewest layers that make the same calls, which is one of each kind."""
        return tuple(dict.fromkeys(plan.layers))

    def rank_for_compiling(self, rank: Rank) -> Rank:
        """A rank that compiles the same kernels in as little memory as it can."""
        return rank
