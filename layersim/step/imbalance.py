"""With `--ep`, how long a rank with the mean load waits for the one whose experts were chosen most often."""

from dataclasses import replace

from layersim.backends import find_backend
from layersim.backends.roofline import least_work
from layersim.backends.selection import Choice
from layersim.ops import OPS
from layersim.ops.expert_loads import busiest_load, busiest_reads
from layersim.ops.fusion import Chain
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.cards import Card
from layersim.spec.request.values import Values
from layersim.spec.results.step import IMBALANCE, OpRow
from layersim.step.rows import CallCost, collective_rows

NOTE = (
    "the rows are those of a rank whose experts have the mean load; `imbalance` is its wait for the busiest rank, "
    "whose further work is priced at the roofline"
)


def waiting_rows(plan: Plan, choice: Choice, card: Card, values: Values) -> list[OpRow]:
    """A balanced routing has no such wait, and with a skewed one the busiest rank is the one that is timed."""
    layout = plan.rank.parallelism
    if not layout.ep or values.routing != "random" or card.is_cpu:
        return []

    def wait_ms(call: Call) -> float:
        """The time of a memory-bound call follows the experts that it reads, and that of any other its rows."""
        parts = whole.each(call.shape) if isinstance(whole := OPS[call.op], Chain) else [(whole, call.shape)]
        [(op, shape)] = (part for part in parts if part[0].family == "moe")
        sizes = shape.tokens, shape["top_k"], shape["experts"], layout.tp
        backend = find_backend(call.op, choice[call.block, call.op])
        work = least_work(replace(call, op=op.name, shape=shape), backend, values, card)
        reads_ms = card.roofline_ms(0, work.moved_bytes)
        rows_ms = work.ms * busiest_load(values.routing, *sizes) if work.ms > reads_ms else 0.0
        return max(reads_ms * busiest_reads(*sizes), rows_ms) - work.ms

    calls = [call for call in plan.calls if "moe" in OPS[call.op].families]
    costs = [CallCost(wait_ms(call), "extrapolated") for call in calls]
    return collective_rows(plan, [replace(call, op=IMBALANCE) for call in calls], costs, lambda call: "-")
