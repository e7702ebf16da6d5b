"""All that differs between the kinds of step. The defaults are those of inference."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch

from layersim.backends import Backend
from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.network import Network
from layersim.planning.memory import inference_memory
from layersim.planning.plan import Plan, ResidentMemory
from layersim.planning.recording import Recorder, resident_memory
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import GIB, Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import BF16_PRECISION, Precision
from layersim.spec.request.parallelism import Parallelism, Rank
from layersim.spec.request.presets import Preset
from layersim.spec.request.values import Values
from layersim.spec.results.step import Memory, Result

Recording = tuple[Sequence[Call], Sequence[Call], Sequence[int]]
"""A plan's `calls`, `collectives` and `live_bytes`."""


@dataclass(frozen=True)
class Mode:
    name: ClassVar[str]
    """As `--mode` has it. Each name is estimated from its own stored steps."""
    default_preset: ClassVar[str]
    graphed: ClassVar[bool] = False
    """Whether the whole step is deployed, and timed, as one CUDA graph."""
    all_reduce_library: ClassVar[str] = "vllm"

    # What runs.

    def engine(self, preset: Preset) -> Engine:
        return ENGINES[preset.engine or "vllm"]

    def with_preset(self, preset: Preset) -> Self:
        """With the layout of the blocks that the preset asks for."""
        return self

    def block_layouts(self) -> tuple["Mode", ...]:
        """This mode with each layout that a preset can ask for."""
        return (self,)

    @property
    def separate_projections(self) -> bool:
        return False

    def why_not(self, backend: Backend) -> str | None:
        return None

    def require_usable(self, calls: Iterable[Call], overrides: Mapping[str, str]) -> None:
        """Refuses a named backend that no card and no installation could make usable in this mode."""

    def ops(self, precision: Precision) -> type[Ops] | None:
        """What substitutes other ops for those that the blocks call."""
        return None

    def context(self, rank: Rank, device: torch.device, values: Values, precision: Precision) -> BuildContext:
        return BuildContext(rank, device, torch.bfloat16, values, precision=precision, ops=self.ops(precision))

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> Network:
        raise NotImplementedError

    def record(self, model: Network, seqlens: tuple[int, ...], chunk: int | None) -> Recording:
        recorder = model.context.runner = Recorder()
        for ids, batch in model.prepare(seqlens, chunk):
            model(ids, batch)
        return recorder.calls, recorder.collectives, recorder.live_bytes

    def plan(
        self,
        rank: Rank,
        layers: tuple[Layer, ...],
        seqlens: tuple[int, ...],
        chunk: int | None = None,
        precision: Precision = BF16_PRECISION,
    ) -> Plan:
        model = self.build(self.context(rank, torch.device("meta"), Values(), precision), layers)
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
        """How often a step makes one of the plan's calls."""
        return 1

    def shards(self, call: Call, parallelism: Parallelism) -> int:
        """How many replicas split the call's work."""
        return 1

    def host_launches(self, plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
        """Those that the engine makes outside CUDA graphs. `launches` has the whole step's for each call."""
        return sum(launches) + sum(map(plan.runs, plan.collectives))

    def memory(
        self, plan: Plan, engine: Engine, activation_bytes: float, footprints: Mapping[Call, Footprint]
    ) -> Memory:
        return inference_memory(plan, engine, activation_bytes)

    def completed(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        """Adds the figures that only this mode has."""
        return result

    def describe(self, parallelism: Parallelism) -> list[str]:
        """What the name of a stored step says besides its model and its workload."""
        return []

    # What a measurement builds.

    def least_bytes(self, plan: Plan) -> int:
        """The GPU memory without which the plan cannot run."""
        return plan.built.weight_bytes + plan.built.state_bytes + plan.built.kv_bytes + max(plan.live_bytes)

    def ample_bytes(self, plan: Plan) -> int:
        """With room for the copies that alternative backends work on, and for the references' fp32 temporaries."""
        return 3 * self.least_bytes(plan) - 2 * plan.built.weight_bytes + GIB

    def to_measure(self, plan: Plan, card: Card) -> Plan:
        """The plan to run on a GPU when `--layers` is not given."""
        return plan

    def measuring_warnings(self, plan: Plan, throttled: bool) -> list[str]:
        """About the layers that `--layers` asked for."""
        return []

    def lightest(self, plan: Plan) -> Plan:
        """The same calls from one layer of each kind."""
        return plan.changed(layers=tuple(dict.fromkeys(plan.layers)))

    def for_compiling(self, plan: Plan) -> Plan:
        """A plan that compiles the same kernels in as little memory as it can."""
        return self.lightest(plan)
