"""The launches that an engine's host makes for a step, one by one and outside CUDA graphs."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from layersim.ops import OPS
from layersim.planning.plan import Plan
from layersim.spec.engines import Engine
from layersim.spec.request.workload import schedule
from layersim.spec.results.step import Host, KernelRow

EAGER_FAMILIES = ("moe", "state_load")
"""An engine runs a block with one of these ops from Python, and not from compiled code."""


def host_of(plan: Plan, engine: Engine, kernels: Sequence[Sequence[KernelRow]]) -> Host:
    """`kernels` has those of each of the plan's calls."""
    pairs = zip(plan.calls, kernels, strict=True)
    launches = [sum(plan.in_step(call, kernel).calls for kernel in own) for call, own in pairs]
    return Host(engine.name, engine.host_us, _launches(plan, engine, launches))


def _launches(plan: Plan, engine: Engine, launches: Sequence[float]) -> float:
    collectives = sum(map(plan.runs, plan.collectives))
    if plan.training:
        return sum(launches) + collectives
    dense = plan.precision.scaling is None and not any(OPS[call.op].family in EAGER_FAMILIES for call in plan.calls)
    weight, own = engine.dense_launches if dense and engine.dense_launches else (1.0, engine.own_launches)
    passes = schedule(plan.seqlens, plan.chunk)
    size, total = len(plan.calls) // len(passes), 0.0
    for index, pieces in enumerate(passes):
        positions = range(index * size, (index + 1) * size)
        if sum(piece.length for piece in pieces) <= engine.graph_tokens:
            total += own + sum(_between_graphs(plan, positions, launches))
        else:
            total += own + weight * (sum(launches[at] for at in positions) + collectives / len(passes))
    return total


def _between_graphs(plan: Plan, positions: range, launches: Sequence[float]) -> Iterator[float]:
    """The ops that follow sequences run eagerly, as do those between two of them that read no weights."""
    for _, run in groupby(positions, lambda at: OPS[plan.calls[at].op].reads_weights):
        if eager := [at for at in run if OPS[plan.calls[at].op].sequential]:
            yield sum(launches[eager[0] : eager[-1] + 1])
            yield plan.runs(plan.calls[eager[0]])  # the graph before them
