"""One call of a robot model, from images to a chunk of actions."""

from dataclasses import replace
from typing import cast

from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.fp8 import PaddedOps
from layersim.blocks.robot.policy import Policy
from layersim.planning.modes.base import Mode
from layersim.planning.plan import Plan
from layersim.spec.cards import Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.errors import LayersimError
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import Precision
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import Request
from layersim.spec.request.presets import Preset
from layersim.spec.results.modes import Control
from layersim.spec.results.step import Result


class RobotCall(Mode):
    name, default_preset, graphed = "prefill", "vla", True

    def engine(self, preset: Preset) -> Engine:
        """By default the host launches nothing, because the call is one CUDA graph."""
        return replace(ENGINES["pytorch"], host_us=0, quantised_host_us=0)

    def ops(self, precision: Precision) -> type[Ops] | None:
        return PaddedOps if precision.scaling == "tensor" else None

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> Policy:
        return Policy(context, cast(VlaConfig, context.rank.config))

    def add_figures(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        config = cast(VlaConfig, plan.rank.config)
        hz, eager_hz = (1e3 / ms if ms else None for ms in (graph_ms, result.wall_ms))
        stages_ms = result.stages_ms(config.stage_names)
        return replace(result, control=Control(config.views, config.steps, stages_ms, graph_ms, hz, eager_hz))

    def check_real_ranks(self, request: Request) -> None:
        raise LayersimError(f"{request.config.name} is a robot model, which runs on one GPU; run it without torchrun")

    def fewest_layers(self, plan: Plan) -> tuple[Layer, ...]:
        """All of a robot model's layers are always built."""
        return plan.layers
