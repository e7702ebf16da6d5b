"""One step that adds a token, and any drafts, to each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from layersim.blocks.context import BuildContext
from layersim.blocks.decoding import DecodingModel, decode_layout
from layersim.ops.batch import Layout
from layersim.planning.modes.base import Mode
from layersim.planning.modes.prefill import is_dense
from layersim.planning.plan import Plan
from layersim.spec.cards import Card
from layersim.spec.engines import ENGINES, LARGEST_GRAPH, Engine, graph_tokens
from layersim.spec.errors import LayersimError
from layersim.spec.models.config import Layer
from layersim.spec.request.decoding import DRAFT_ACCEPTANCE, Drafts
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.presets import Preset
from layersim.spec.results.modes import Decoded
from layersim.spec.results.step import Result

ASSUMED_ACCEPTANCE = (
    f"each draft is assumed to be accepted {DRAFT_ACCEPTANCE:.0%} of the time, which sets the rate of tokens; "
    "give your model's figure with --accepted"
)


@dataclass(frozen=True)
class Decode(Mode):
    name, default_preset, graphed, keeps_clock = "decode", "vllm", True, True
    drafts: Drafts

    def engine(self, preset: Preset) -> Engine:
        """FP8 costs the host nothing more inside a graph."""
        engine = ENGINES[preset.engine or "vllm"]
        return replace(engine, quantised_host_us=engine.host_us)

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> DecodingModel:
        return DecodingModel(context, tuple(name for layer in layers for name in layer), self.drafts.count)

    def layout(self, seqlens: tuple[int, ...]) -> Layout:
        return decode_layout(seqlens, self.drafts.count)

    def host_launches(self, plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
        tokens = len(plan.seqlens) * (1 + self.drafts.count)
        own = engine.decode_launches(tokens, self.drafts.count, is_dense(plan))
        graphed = engine.graph_tokens and tokens <= LARGEST_GRAPH
        return own if graphed else own + super().host_launches(plan, engine, launches)

    def add_figures(self, result: Result, plan: Plan, card: Card, graph_ms: float | None, traffic_ms: float) -> Result:
        width = 1 + self.drafts.count
        record = Decoded(self.drafts, graph_tokens(len(plan.seqlens) * width, width))
        return replace(result, decode=record, warnings=(*result.warnings, *[ASSUMED_ACCEPTANCE] * self.drafts.assumed))

    def describe(self, parallelism: Parallelism) -> list[str]:
        return ["decode", *[f"{self.drafts.count} drafts"] * bool(self.drafts.count)]

    def check_real_ranks(self, request: Request) -> None:
        raise LayersimError("a decode step is timed on one GPU, as one rank's share; run it without torchrun")
