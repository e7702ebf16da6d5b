"""From the built layers' calls to the whole model's rows and memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from layersim.backends import find_backend
from layersim.backends.roofline import least_work
from layersim.backends.selection import Choice
from layersim.estimate import links
from layersim.ops import COLLECTIVES, OPS
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.cards import Card
from layersim.spec.engines import Engine
from layersim.spec.request.training import FORWARD
from layersim.spec.request.values import Values
from layersim.spec.results.step import UNATTRIBUTED, KernelRow, OpRow, RowSource, least_sure

FUSED_ALL_REDUCE = (
    "at this size vLLM fuses each all-reduce with the next norm, which takes several GPUs to time; "
    "its plain all-reduce and the norm stand in for that kernel"
)


@dataclass(frozen=True)
class CallCost:
    ms: float
    source: RowSource
    kernels: tuple[KernelRow, ...] = ()
    error_ms: float | None = None


def op_rows(plan: Plan, choice: Choice, card: Card, values: Values, costs: Sequence[CallCost]) -> list[OpRow]:
    """An op's variants share its row, unless they differ in backend or dtype."""
    groups: dict[tuple[str, str, str, str, str], list[tuple[Call, CallCost]]] = {}
    for call, cost in zip(plan.calls, costs, strict=True):
        op = OPS[call.op]
        key = call.block, op.family, choice[call.block, call.op], op.dtype(call.shape), call.phase
        groups.setdefault(key, []).append((call, cost))
    least = {
        call: least_work(call, find_backend(call.op, choice[call.block, call.op]), values, card)
        for call in set(plan.calls)
    }
    rows = []
    for (block, family, backend, dtype, _), calls in groups.items():
        sized = [(plan.repeats(call), least[call]) for call, _ in calls]
        row = replace(
            _row(plan, block, family, backend, calls),
            roofline_ms=None if card.is_cpu else sum(n * work.ms for n, work in sized),
            dtype=dtype,
            flops=sum(n * work.flops for n, work in sized),
            moved_bytes=sum(n * work.moved_bytes for n, work in sized),
        )
        rows.append(row)
    return rows


def is_fused(call: Call, engine: Engine) -> bool:
    limit = dict(engine.fused_all_reduce).get(call.shape["ranks"], 0)
    return call.op == "all_reduce" and COLLECTIVES[call.op].bytes(call.shape) <= limit


def collective_rows(plan: Plan, card: Card, engine: Engine, inter_node_bytes_per_s: float | None) -> list[OpRow]:
    sizes = [(call.op, COLLECTIVES[call.op].bytes(call.shape)) for call in plan.collectives]
    tp, library = plan.rank.parallelism.tp, plan.mode.all_reduce_library
    # Each look-up reads the user's link table, and most calls are alike.
    costs = {
        (op, size): CallCost(*links.collective_ms(card.key, op, tp, size, inter_node_bytes_per_s, library))
        for op, size in dict.fromkeys(sizes)
    }
    libraries = {op: links.library_of(card.key, op, tp, library) for op, _ in costs}
    priced = [
        replace(costs[size], source="extrapolated") if is_fused(call, engine) else costs[size]
        for call, size in zip(plan.collectives, sizes, strict=True)
    ]
    return [
        _row(plan, block, op, libraries[op], calls, collective=True)
        for (block, op, _), calls in _by_site(plan.collectives, priced).items()
    ]


def measured_collective_rows(plan: Plan, made: Sequence[Call], costs: Sequence[CallCost], library: str) -> list[OpRow]:
    return [
        _row(plan, block, op, library, calls, collective=True)
        for (block, op, _), calls in _by_site(made, costs).items()
    ]


def unattributed_row(plan: Plan, kernels: Iterable[KernelRow]) -> OpRow:
    merged = merged_kernels(kernels, plan.mode.micro_batches * plan.rank.config.layers / len(plan.layers))
    calls, ms = round(sum(kernel.calls for kernel in merged)), sum((kernel.ms for kernel in merged), 0.0)
    return OpRow(UNATTRIBUTED, "-", "-", FORWARD, calls, ms, "measured", kernels=merged)


def _by_site(
    calls: Sequence[Call], costs: Sequence[CallCost]
) -> dict[tuple[str, str, str], list[tuple[Call, CallCost]]]:
    sites: dict[tuple[str, str, str], list[tuple[Call, CallCost]]] = {}
    for call, cost in zip(calls, costs, strict=True):
        sites.setdefault((call.block, call.op, call.phase), []).append((call, cost))
    return sites


def _row(
    plan: Plan, block: str, op: str, backend: str, calls: list[tuple[Call, CallCost]], collective: bool = False
) -> OpRow:
    source = least_sure(cost.source for _, cost in calls)
    weighed = [(plan.repeats(call), cost) for call, cost in calls]
    errors_ms = [n * cost.error_ms for n, cost in weighed if cost.error_ms is not None]
    return OpRow(
        op,
        block,
        backend,
        calls[0][0].phase or FORWARD,
        round(sum(plan.runs(call) for call, _ in calls)),
        sum(n * cost.ms for n, cost in weighed),
        source,
        collective=collective,
        kernels=merged_kernels((plan.in_step(call, kernel) for call, cost in calls for kernel in cost.kernels), 1),
        error_ms=sum(errors_ms) if errors_ms else None,
    )


def merged_kernels(kernels: Iterable[KernelRow], scale: float) -> tuple[KernelRow, ...]:
    totals: dict[str, tuple[float, float]] = {}
    for kernel in kernels:
        calls, ms = totals.get(kernel.name, (0.0, 0.0))
        totals[kernel.name] = calls + kernel.calls * scale, ms + kernel.ms * scale
    rows = (KernelRow(name, round(calls, 2), ms) for name, (calls, ms) in totals.items())
    return tuple(sorted(rows, key=lambda row: -row.ms))
