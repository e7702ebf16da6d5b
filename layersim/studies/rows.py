"""From the built layers' calls to the whole model's rows and memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from layersim.backends import find_backend
from layersim.backends.selection import Choice
from layersim.blocks.plan import Plan
from layersim.blocks.tape import Tape
from layersim.blocks.training_memory import peak_memory
from layersim.estimate import links
from layersim.ops import COLLECTIVES, OPS
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import GIB, Card
from layersim.spec.result import UNATTRIBUTED, KernelRow, Memory, OpRow, RowSource
from layersim.spec.training import BACKWARD, FORWARD

RESERVED_BYTES = GIB
"""The CUDA context and the libraries' workspaces, which a model cannot use."""
BY_SIZE = "multi_tensor_apply"
"""PyTorch launches these kernels once for a fixed number of elements, so a shard needs fewer of them."""


@dataclass(frozen=True)
class CallCost:
    ms: float
    source: RowSource
    kernels: tuple[KernelRow, ...] = ()
    error_ms: float | None = None


def op_rows(plan: Plan, choice: Choice, card: Card, costs: Sequence[CallCost]) -> list[OpRow]:
    """An op's variants share its row, unless they differ in backend or dtype."""
    groups: dict[tuple[str, str, str, str, str], list[tuple[Call, CallCost]]] = {}
    for call, cost in zip(plan.calls, costs, strict=True):
        op = OPS[call.op]
        key = call.block, op.family, choice[call.block, call.op], op.dtype(call.shape), call.phase
        groups.setdefault(key, []).append((call, cost))
    demands = {
        (op, shape): (
            0.0 if card.is_cpu else OPS[op].roofline_ms(shape, card),
            OPS[op].flops(shape),
            OPS[op].bytes(shape),
        )
        for op, shape in {(call.op, call.shape) for call in plan.calls}
    }
    rows = []
    for (block, family, backend, dtype, _), calls in groups.items():
        passes = _passes(calls[0][0], backend)
        sized = [(passes * plan.repeats(call), *demands[call.op, call.shape]) for call, _ in calls]
        row = replace(
            _row(plan, block, family, backend, calls),
            roofline_ms=None if card.is_cpu else sum(n * least_ms for n, least_ms, _, _ in sized),
            dtype=dtype,
            flops=sum(n * flops for n, _, flops, _ in sized),
            moved_bytes=sum(n * moved for n, _, _, moved in sized),
        )
        rows.append(row)
    return rows


def _passes(call: Call, backend: str) -> int:
    """Its work in forward calls. A backward call makes two products for each one of the forward call."""
    if not call.phase or OPS[call.op].family == "autograd":
        return 1
    if find_backend(call.op, backend).early_gradients:
        return 0 if call.phase == BACKWARD else 3
    return 2 if call.phase == BACKWARD else 1


def collective_rows(plan: Plan, card: Card, inter_node_bytes_per_s: float | None) -> list[OpRow]:
    sizes = [(call.op, COLLECTIVES[call.op].bytes(call.shape)) for call in plan.collectives]
    tp, training = plan.rank.tp, plan.training is not None
    # Each look-up reads the user's link table, and most calls are alike.
    costs = {
        (op, size): CallCost(*links.collective_ms(card.key, op, tp, size, inter_node_bytes_per_s, training))
        for op, size in dict.fromkeys(sizes)
    }
    libraries = {op: links.library_of(card.key, op, tp, training) for op, _ in costs}
    return [
        _row(plan, block, op, libraries[op], calls, collective=True)
        for (block, op, _), calls in _by_site(plan.collectives, [costs[each] for each in sizes]).items()
    ]


def measured_collective_rows(plan: Plan, made: Sequence[Call], costs: Sequence[CallCost], library: str) -> list[OpRow]:
    return [
        _row(plan, block, op, library, calls, collective=True)
        for (block, op, _), calls in _by_site(made, costs).items()
    ]


def unattributed_row(plan: Plan, kernels: Iterable[KernelRow]) -> OpRow:
    batches = plan.training.accumulate if plan.training else 1
    merged = merged_kernels(kernels, batches * plan.rank.config.layers / len(plan.layers))
    calls, ms = round(sum(kernel.calls for kernel in merged)), sum((kernel.ms for kernel in merged), 0.0)
    return OpRow(UNATTRIBUTED, "-", "-", FORWARD, calls, ms, "measured", kernels=merged)


def stages_ms(stages: Iterable[str], ops: Sequence[OpRow]) -> dict[str, float]:
    return {stage: sum(row.ms for row in ops if row.block.startswith(f"{stage}.")) for stage in stages}


def memory(plan: Plan, activation_bytes: float) -> Memory:
    parts = plan.total.weight_bytes, plan.total.state_bytes, plan.total.kv_bytes, activation_bytes
    return Memory(*(size / GIB for size in (*parts, sum(parts))))


def training_memory(plan: Plan, footprints: Mapping[Call, Footprint]) -> Memory:
    """Follows every layer of the model, though only the period was run."""
    assert plan.training
    tape = Tape(plan.rank, plan.rank.config.layer_list(), plan.seqlens, plan.training)
    peak = peak_memory(tape, plan.training, footprints)
    parts = peak.weights, 0, 0, peak.activations, peak.total, peak.gradients, peak.optimizer
    return Memory(*(size / GIB for size in parts))


def fits(needs: Memory, card: Card) -> bool | None:
    return None if card.is_cpu else needs.peak * GIB + RESERVED_BYTES <= card.memory_bytes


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
    sources = {cost.source for _, cost in calls}
    source: RowSource = "extrapolated" if "extrapolated" in sources else sources.pop()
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
        kernels=merged_kernels((_in_step(plan, call, kernel) for call, cost in calls for kernel in cost.kernels), 1),
        error_ms=sum(errors_ms) if errors_ms else None,
    )


def _in_step(plan: Plan, call: Call, kernel: KernelRow) -> KernelRow:
    """What one call's kernel comes to in the whole model's step."""
    runs, shards = plan.runs(call), plan.shards(call)
    launches = math.ceil(kernel.calls / shards) if shards > 1 and BY_SIZE in kernel.name else kernel.calls
    return KernelRow(kernel.name, runs * launches, runs / shards * kernel.ms)


def merged_kernels(kernels: Iterable[KernelRow], scale: float) -> tuple[KernelRow, ...]:
    totals: dict[str, tuple[float, float]] = {}
    for kernel in kernels:
        calls, ms = totals.get(kernel.name, (0.0, 0.0))
        totals[kernel.name] = calls + kernel.calls * scale, ms + kernel.ms * scale
    rows = (KernelRow(name, round(calls, 2), ms) for name, (calls, ms) in totals.items())
    return tuple(sorted(rows, key=lambda row: -row.ms))
