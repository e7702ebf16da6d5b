"""One training step of a robot model, in which some stages may be frozen."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Self, cast

from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.robot.fine_tuning import TrainedPolicy
from layersim.ops.base import BF16
from layersim.planning.modes.train import Train
from layersim.planning.plan import Plan
from layersim.planning.training.frozen_tape import FrozenTape
from layersim.planning.training.tape import Tape
from layersim.spec.cards import GIB, Card
from layersim.spec.errors import LayersimError
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import Precision
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import Rank
from layersim.spec.request.presets import load_preset
from layersim.spec.request.training import FORWARD, OPTIMIZER, STATE_BYTES
from layersim.spec.results.modes import FineTuned, Trained
from layersim.spec.results.step import Result


class FineTune(Train):
    """All of a robot model's layers are always built."""

    tape = FrozenTape

    def with_separate_projections(self, separate: bool) -> Self:
        return self

    def check_backends(self, request: Request, overrides: Mapping[str, str]) -> None:
        if request.preset and not request.fastest and load_preset(request.preset).separate_projections:
            raise LayersimError(
                f"preset {request.preset} has a GEMM for each projection, and a robot model's are always merged; "
                "use --preset train or torch"
            )
        super().check_backends(request, overrides)

    def check_real_ranks(self, request: Request) -> None:
        raise LayersimError(
            f"{request.config.name} is a robot model, which is measured on one GPU; run it without torchrun, and "
            "--dp takes its traffic from the link tables"
        )

    def ops(self, precision: Precision) -> type[Ops]:
        if precision.scaling:
            raise LayersimError("FP8 training is not modelled for robot models; use --dtype bf16")
        return super().ops(precision)

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> TrainedPolicy:
        if self.options.selective:
            raise LayersimError("--checkpoint-policy selective is not modelled for robot models; use --checkpoint")
        return TrainedPolicy(context, cast(VlaConfig, context.rank.config), self.options)

    def live_bytes(self, tape: Tape) -> int:
        """The results that get a gradient, and all those of the largest layer, which may be a frozen one."""
        kept, by_layer = 0, Counter[int | None]()
        for buffer in tape.buffers.values():
            if buffer.producer is not None:
                kept += buffer.size_bytes * buffer.differentiable
                by_layer[tape.forward[buffer.producer].layer] += buffer.size_bytes
        return kept + max(by_layer.values())

    def replica_messages(self, plan: Plan, phase: str, collective: str) -> dict[str, tuple[int, int]]:
        """Only trained weights have gradients to reduce. FSDP gathers again only what the backward pass reaches."""
        if phase == FORWARD:
            return plan.weight_messages
        if collective == "all_gather":
            every = Counter(call.block for call in plan.block_calls)
            reached = Counter(call.block for call in plan.block_calls if call.has_backward)
            shares = ((block, reached[block] / every[block], *sent) for block, sent in plan.weight_messages.items())
            return {block: (max(1, round(share * n)), round(share * size)) for block, share, n, size in shares if share}
        found: dict[str, tuple[int, int]] = {}
        for block, parameters in _updates(plan):
            count, size_bytes = found.get(block, (0, 0))
            found[block] = count + 1, size_bytes + parameters * BF16
        return found

    def add_figures(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        config, result = (
            cast(VlaConfig, plan.rank.config),
            super().add_figures(result, plan, card, graph_ms, traffic_ms),
        )
        trained = dict.fromkeys(config.stage_names, 0)
        for block, parameters in _updates(plan):
            trained[block.partition(".")[0]] += parameters
        record = FineTuned(config.views, config.freeze, plan.total.parameters, trained)
        return replace(result, training=replace(cast(Trained, result.training), fine_tuning=record))

    def parameter_bytes(self, plan: Plan) -> int:
        trained = sum(parameters for _, parameters in _updates(plan))
        return plan.built.weight_bytes + trained * (BF16 + STATE_BYTES[self.options.optimizer_state])

    def ample_bytes(self, plan: Plan) -> int:
        return self.least_bytes(plan) + 2 * max(plan.live_bytes) + GIB

    def plan_to_measure(self, plan: Plan, card: Card) -> Plan:
        return plan

    def fewest_layers(self, plan: Plan) -> tuple[Layer, ...]:
        return plan.layers

    def rank_for_compiling(self, rank: Rank) -> Rank:
        return rank


def _updates(plan: Plan) -> Iterator[tuple[str, int]]:
    """The block and the number of parameters of each of the optimizer's calls."""
    return ((call.block, call.shape.tokens) for call in plan.calls if call.phase == OPTIMIZER)
