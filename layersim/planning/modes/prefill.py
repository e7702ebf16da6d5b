"""The forward passes that fill the caches for a batch of prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from layersim.blocks.context import BuildContext
from layersim.blocks.model import Model
from layersim.ops import OPS
from layersim.planning.modes.base import Mode
from layersim.planning.plan import Plan
from layersim.spec.engines import Engine
from layersim.spec.models.blocks import MlaSpec
from layersim.spec.models.config import Layer
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.workload import schedule


@dataclass(frozen=True)
class Prefill(Mode):
    name, default_preset = "prefill", "vllm"
    prefix: int = 0

    def build(self, context: BuildContext, layers: tuple[Layer, ...]) -> Model:
        model = Model(context, tuple(name for layer in layers for name in layer))
        model.prefix = self.prefix
        return model

    def describe(self, parallelism: Parallelism) -> list[str]:
        return [f"{self.prefix:,} cached"] if self.prefix else []

    def host_launches(self, plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
        collectives = sum(map(plan.runs, plan.collectives))
        dense = plan.precision.scaling != "block" and is_dense(plan)
        weight, own = engine.dense_launches if dense and engine.dense_launches else (1.0, engine.own_launches)
        passes = schedule(plan.seqlens, plan.chunk, self.prefix)
        total, graph_tokens = 0.0, engine.graph_tokens if engine.graphs_any_prefill or _is_plain(plan) else 0
        for pieces, positions in zip(passes, _pass_positions(plan), strict=True):
            if sum(piece.length for piece in pieces) <= graph_tokens:
                total += own + sum(_between_graphs(plan, positions, launches))
            else:
                total += own + weight * (sum(launches[at] for at in positions) + collectives / len(passes))
        return total


def is_dense(plan: Plan) -> bool:
    """Whether the model has neither experts nor recurrent states, so that an engine compiles it whole."""
    return not any(OPS[call.op].eager for call in plan.calls)


def _is_plain(plan: Plan) -> bool:
    layout, specs = plan.rank.parallelism, plan.rank.config.blocks.values()
    return layout.cp == layout.expert_ranks == 1 and not any(isinstance(spec, MlaSpec) for spec in specs)


def _pass_positions(plan: Plan) -> list[range]:
    """Each pass begins with the embedding. Their lengths differ, because MLA makes more calls for cached tokens."""
    first = plan.calls[0]
    starts = [at for at, call in enumerate(plan.calls) if (call.block, call.op) == (first.block, first.op)]
    return [range(*ends) for ends in pairwise([*starts, len(plan.calls)])]


def _between_graphs(plan: Plan, positions: range, launches: Sequence[float]) -> Iterator[float]:
    """The host's launches in a pass that replays piecewise CUDA graphs.

    Convs, scans and attention run outside the graphs. So do the ops between two of them, unless one reads weights.
    """
    for _, run in groupby(positions, lambda at: OPS[plan.calls[at].op].reads_weights):
        if eager := [at for at in run if OPS[plan.calls[at].op].sequential]:
            yield sum(launches[eager[0] : eager[-1] + 1])
            yield plan.runs(plan.calls[eager[0]])  # one launch for the graph that precedes them
