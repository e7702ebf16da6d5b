"""One training step: the forward and backward passes of each micro-batch, then the optimizer."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, lru_cache
from typing import ClassVar, Self, cast

from layersim.backends import backends_for, find_in_family
from layersim.backends.selection import Obstacle
from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.network import Network
from layersim.blocks.training import fp8
from layersim.blocks.training.cacheless import CachelessOps
from layersim.blocks.training.model import TrainedModel
from layersim.blocks.training.optimizer import TrainedNetwork
from layersim.ops import OPS
from layersim.ops.base import FP32
from layersim.planning.modes.base import META, Mode
from layersim.planning.plan import Plan
from layersim.planning.recording import Recording
from layersim.planning.training.calls import step_calls, step_collectives
from layersim.planning.training.flops import model_flops
from layersim.planning.training.memory import peak_memories
from layersim.planning.training.schedule import schedule_time
from layersim.planning.training.sharing import block_shards, reshards, weight_collectives
from layersim.planning.training.stages import stages_of
from layersim.planning.training.tape import Tape
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import GIB, Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.blocks import ExpertsSpec
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import Precision
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import Parallelism, Rank
from layersim.spec.request.presets import Preset
from layersim.spec.request.training import BACKWARD, FORWARD, OPTIMIZER, STATE_BYTES, Training
from layersim.spec.request.values import Values
from layersim.spec.results.modes import Trained, TrainingOptions
from layersim.spec.results.step import Memory, PipelineStage, Result

NO_BACKWARD = "it has no backward pass"
HEAVY_LOSS = (
    "the time may be up to a tenth high: the whole loss ran beside a part of the layers, which lowers the clock at the "
    "power limit; leave out --layers to run as many as fit"
)
SMALL_VOCAB, NARROW_EXPERTS = 1024, 64


@dataclass(frozen=True)
class Train(Mode):
    name, default_preset, all_reduce_library = "train", "train", "nccl"
    tape: ClassVar[type[Tape]] = Tape
    options: Training

    @property
    def phases(self) -> tuple[str, ...]:
        return FORWARD, BACKWARD

    def engine(self, preset: Preset) -> Engine:
        return ENGINES["pytorch"]

    @property
    def separate_projections(self) -> bool:
        return self.options.separate_projections

    def with_separate_projections(self, separate: bool) -> Self:
        return replace(self, options=replace(self.options, separate_projections=separate))

    def obstacle(self, other: Obstacle) -> Obstacle:
        return lambda backend: other(backend) if backend.trains else NO_BACKWARD

    def check_backends(self, request: Request, overrides: Mapping[str, str]) -> None:
        calls = self.plan(request.rank, request.layers, request.seqlens).calls if overrides else ()
        used = [OPS[name] for name in dict.fromkeys(call.op for call in calls)]
        for key, name in overrides.items():
            variants = [op for op in used if key in (op.name, op.family)]
            if variants and not any(backend.trains for backend in find_in_family(key, name)):
                able = dict.fromkeys(b.name for op in variants for b in backends_for(op.name).values() if b.trains)
                raise LayersimError(
                    f"{key} backend {name} cannot be used: {NO_BACKWARD}; for training, --backend {key}= can be "
                    f"{listing(able)}"
                )

    def ops(self, precision: Precision) -> type[Ops]:
        return fp8.Fp8TrainingOps if precision.scaling else CachelessOps

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> TrainedNetwork:
        return TrainedModel(context, layers, self.options)

    def record(self, model: Network, seqlens: tuple[int, ...], chunk: int | None) -> Recording:
        tape = self.tape(cast(TrainedNetwork, model), seqlens)
        calls = step_calls(tape, self.options)
        return calls, step_collectives(tape), [self.live_bytes(tape)] * len(calls)

    def live_bytes(self, tape: Tape) -> int:
        return sum(each.size_bytes for each in tape.buffers.values() if each.producer is not None)

    @property
    def micro_batches(self) -> int:
        return self.options.accumulate

    def runs(self, call: Call) -> int:
        """The first micro-batch has no earlier gradients to accumulate into."""
        return 1 if call.phase == OPTIMIZER else self.micro_batches - (call.op == "accumulate")

    def shards(self, call: Call, plan: Plan) -> float:
        """FSDP adds gradients and updates weights after it has split them."""
        split = call.phase == OPTIMIZER or (call.op == "accumulate" and reshards(plan.rank.parallelism))
        return block_shards(plan, call.block) if split else 1

    def host_launches(self, plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
        """Each pipeline stage has its own host, so with stages these are the launches on the longest path."""
        stages = plan.rank.parallelism.pp
        sent = [
            (block, OPTIMIZER, each.rounds * count / stages)
            for each in weight_collectives(plan)
            for _, messages in each.parts
            for block, (count, _) in messages.items()
        ]
        if stages == 1:
            return super().host_launches(plan, engine, launches) + sum(count for *_, count in sent)
        work = [*sent, *((call.block, call.phase, n) for call, n in zip(plan.calls, launches, strict=True))]
        work += [(call.block, call.phase, plan.runs(call)) for call in plan.collectives]
        return schedule_time([stage.time(work, self.micro_batches) for stage in stages_of(plan)], self.micro_batches)

    def memory(
        self, plan: Plan, engine: Engine, activation_bytes: float, footprints: Mapping[Call, Footprint]
    ) -> Memory:
        return self._peaks(plan, footprints, [range(plan.rank.config.layers)])[0]

    def stages(self, plan: Plan, footprints: Mapping[Call, Footprint]) -> tuple[PipelineStage, ...]:
        if plan.rank.parallelism.pp == 1:
            return ()
        layers = [stage.layers for stage in stages_of(plan)]
        return tuple(map(PipelineStage, map(len, layers), self._peaks(plan, footprints, layers)))

    def _peaks(self, plan: Plan, footprints: Mapping[Call, Footprint], stages: Sequence[range]) -> list[Memory]:
        layout, policy = plan.rank.parallelism, self.options.checkpoint_policy if self.options.selective else None
        mode = replace(self, options=Training(separate_projections=self.separate_projections, checkpoint_policy=policy))
        rank = replace(plan.rank, parallelism=replace(layout, dp=1, pp=1, fsdp=False))
        tape = _whole_tape(_Taped(mode, rank, repr(rank), plan.seqlens, plan.precision))
        return list(peak_memories(tape, self.options, layout, footprints, stages))

    def add_figures(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        options = TrainingOptions(**asdict(self.options), dp=plan.rank.parallelism.dp, fsdp=plan.rank.parallelism.fsdp)
        trained = Trained(options, model_flops(plan), None if card.is_cpu else card.peak_flops, traffic_ms)
        return replace(result, training=trained, notes=(*result.notes, *[fp8.NOTE] * bool(plan.precision.scaling)))

    def describe(self, parallelism: Parallelism) -> list[str]:
        layout = ["separate projections"] * self.separate_projections
        return ["training", *layout, *self.options.describe(), *parallelism.describe_replicas()]

    def parameter_bytes(self, plan: Plan) -> int:
        return 2 * plan.built.weight_bytes + plan.built.parameters * STATE_BYTES[self.options.optimizer_state]

    def least_bytes(self, plan: Plan) -> int:
        """The activations are left out, since the backends decide which of them are kept."""
        return self.parameter_bytes(plan)

    def ample_bytes(self, plan: Plan) -> int:
        """An eager loss holds the logits three times in fp32."""
        logits = max(call.shape.tokens * call.shape["vocab"] for call in plan.calls if call.op == "loss")
        return self.least_bytes(plan) + plan.built.weight_bytes + 3 * max(plan.live_bytes) + 3 * FP32 * logits + GIB

    def plan_to_measure(self, plan: Plan, card: Card) -> Plan:
        """Builds as many periods as fit, because with few layers the loss raises the power above the real step's."""
        every, period = plan.rank.config.layer_list(), len(plan.layers)
        counts = [n for n in (*range(2 * period, len(every), period), len(every)) if set(every[:n]) == set(every)]
        with_layers = cache(lambda count: plan.changed(layers=every[:count]))
        fitting = bisect_left(counts, True, key=lambda count: self.ample_bytes(with_layers(count)) > card.memory_bytes)
        return with_layers(counts[fitting - 1]) if fitting else plan

    def layers_warnings(self, plan: Plan, throttled: bool) -> list[str]:
        return [HEAVY_LOSS] if throttled and max(plan.scales.values()) > 1 else []

    def rank_for_compiling(self, rank: Rank) -> Rank:
        """Shrinks the vocabulary and the experts, which take much memory and need little compiling."""
        blocks = {
            name: spec.model_copy(update={"width": NARROW_EXPERTS}) if isinstance(spec, ExpertsSpec) else spec
            for name, spec in rank.config.blocks.items()
        }
        return replace(rank, config=rank.config.model_copy(update={"vocab": SMALL_VOCAB, "blocks": blocks}))


@dataclass(frozen=True)
class _Taped:
    """All that a tape depends on, so that the layouts and options that `plan` tries can share one."""

    mode: Train
    rank: Rank = field(compare=False)
    rank_text: str
    """A config cannot be hashed."""
    seqlens: tuple[int, ...]
    precision: Precision


@lru_cache(maxsize=64)
def _whole_tape(step: _Taped) -> Tape:
    """Follows every layer of the model, even if only some were run."""
    context = step.mode.context(step.rank, META, Values(), step.precision)
    model = step.mode.build_fused(context, step.rank.config.layer_list(), step.seqlens, None)
    return step.mode.tape(cast(TrainedNetwork, model), step.seqlens)
