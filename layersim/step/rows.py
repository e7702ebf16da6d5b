"""Scales the times of the built layers' calls to the whole model's rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from layersim.backends import find_backend
from layersim.backends.roofline import Work, least_work
from layersim.backends.selection import Choice
from layersim.ops import COLLECTIVES, OPS
from layersim.planning.plan import Plan
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import Card
from layersim.spec.request.training import FORWARD
from layersim.spec.request.values import Values
from layersim.spec.results.step import UNATTRIBUTED, KernelRow, OpRow, RowSource, least_sure

SIDE = ".shared"
"""It follows the block's name in the rows of a side stream, which runs the shared expert."""


@dataclass(frozen=True)
class CallCost:
    ms: float
    source: RowSource
    kernels: tuple[KernelRow, ...] = ()
    error_ms: float | None = None
    footprint: Footprint = field(default_factory=Footprint)


Group = list[tuple[Call, CallCost]]
"""The calls that share a row."""


def op_rows(plan: Plan, choice: Choice, card: Card, values: Values, costs: Sequence[CallCost]) -> list[OpRow]:
    """An op's variants share its row, unless they differ in backend or dtype."""
    least = cache(lambda call: least_work(call, find_backend(call.op, choice[call.block, call.op]), values, card))

    def key(call: Call) -> tuple[str, str, str]:
        return OPS[call.op].family, choice[call.block, call.op], OPS[call.op].dtype(call.shape)

    def row(group: Group) -> OpRow:
        return compute_row(plan, card, *key(group[0][0]), group, [least(call) for call, _ in group])

    return with_overlap([row(group) for group in _groups(plan.calls, costs, key)], plan, card)


def compute_row(
    plan: Plan, card: Card, op: str, backend: str, dtype: str, group: Group, least: Sequence[Work]
) -> OpRow:
    """`least` has the least work of each call. A side stream's row has no roofline, as it holds only exposed time."""
    found = _row(plan, op, backend, group)
    if group[0][0].lane == "side":
        return replace(found, block=found.block + SIDE, dtype=dtype)
    sized = [(plan.repeats(call), work) for (call, _), work in zip(group, least, strict=True)]
    return replace(
        found,
        roofline_ms=None if card.is_cpu else sum(n * work.ms for n, work in sized),
        dtype=dtype,
        flops=sum(n * work.flops for n, work in sized),
        moved_bytes=sum(n * work.moved_bytes for n, work in sized),
    )


def with_overlap(rows: Sequence[OpRow], plan: Plan, card: Card) -> list[OpRow]:
    """Leaves a side stream's rows only the time by which they outlast the main stream's calls beside them."""
    beside = {(call.block, OPS[call.op].family) for call in plan.calls if call.lane == "main"}

    def exposed(row: OpRow) -> OpRow:
        if card.is_cpu or not row.block.endswith(SIDE):
            return row
        side_ms = sum(each.ms + each.overlapped_ms for each in rows if each.block == row.block)
        main_ms = sum(each.ms for each in rows if each.block + SIDE == row.block and (each.block, each.op) in beside)
        whole_ms, share = row.ms + row.overlapped_ms, max(0.0, 1 - main_ms / side_ms) if side_ms else 0.0
        error_ms = row.error_ms and row.error_ms * bool(share)
        return replace(row, ms=share * whole_ms, overlapped_ms=(1 - share) * whole_ms, error_ms=error_ms)

    return list(map(exposed, rows))


def collective_rows(
    plan: Plan, calls: Sequence[Call], costs: Sequence[CallCost], library_of: Callable[[Call], str]
) -> list[OpRow]:
    groups = ((group[0][0], group) for group in _groups(calls, costs, row_op))
    return [replace(_row(plan, row_op(first), library_of(first), group), collective=True) for first, group in groups]


def row_op(call: Call) -> str:
    """The op of a collective's row."""
    return COLLECTIVES[call.op].family if call.op in COLLECTIVES else call.op


def unattributed_row(plan: Plan, kernels: Iterable[KernelRow]) -> OpRow:
    layers = plan.rank.config.layers / plan.rank.parallelism.pp
    merged = merged_kernels(kernels, plan.mode.micro_batches * layers / len(plan.layers))
    calls, ms = round(sum(kernel.calls for kernel in merged)), sum((kernel.ms for kernel in merged), 0.0)
    return OpRow(UNATTRIBUTED, "-", "-", plan.mode.phases[0] or FORWARD, calls, ms, "measured", kernels=merged)


def _groups(calls: Sequence[Call], costs: Sequence[CallCost], key: Callable[[Call], object]) -> Iterable[Group]:
    groups: dict[object, Group] = {}
    for call, cost in zip(calls, costs, strict=True):
        groups.setdefault((call.block, call.phase, call.lane == "side", key(call)), []).append((call, cost))
    return groups.values()


def _row(plan: Plan, op: str, backend: str, calls: Group) -> OpRow:
    weighed = [(plan.repeats(call), cost) for call, cost in calls]
    errors_ms = [n * cost.error_ms for n, cost in weighed if cost.error_ms is not None]
    return OpRow(
        op,
        calls[0][0].block,
        backend,
        calls[0][0].phase or FORWARD,
        round(sum(plan.runs(call) for call, _ in calls)),
        sum(n * cost.ms for n, cost in weighed),
        least_sure(cost.source for _, cost in calls),
        kernels=merged_kernels(
            (KernelRow(*each) for call, cost in calls for each in plan.in_step(call, cost.kernels)), 1
        ),
        error_ms=sum(errors_ms) if errors_ms else None,
    )


def merged_kernels(kernels: Iterable[KernelRow], scale: float) -> tuple[KernelRow, ...]:
    totals: dict[str, tuple[float, float]] = {}
    for kernel in kernels:
        calls, ms = totals.get(kernel.name, (0.0, 0.0))
        totals[kernel.name] = calls + kernel.calls * scale, ms + kernel.ms * scale
    rows = (KernelRow(name, round(calls, 2), ms) for name, (calls, ms) in totals.items())
    return tuple(sorted(rows, key=lambda row: -row.ms))
