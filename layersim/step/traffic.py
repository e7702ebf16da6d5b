"""Prices the collectives inside a step's passes, and says what that assumes."""

from collections.abc import Iterator
from functools import cache

from layersim.estimate import deepep, links
from layersim.ops import COLLECTIVES
from layersim.ops.exchanges.experts import DeepEp
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.cards import Card
from layersim.spec.engines import ENGINES, Engine
from layersim.spec.results.step import OpRow
from layersim.step.rows import CallCost, collective_rows

FUSED_ALL_REDUCE = (
    "at this size vLLM fuses each all-reduce with the next norm, which takes several GPUs to time; "
    "its plain all-reduce and the norm stand in for that kernel"
)
EXPERT_RANKS = (
    "the rows are those of the busiest expert rank, and the exchange of tokens is assumed to overlap with nothing"
)
DEEPEP = (
    "DeepEP is priced from NVIDIA's times for {}; the usual expert kernel, run on the rows that a rank receives, "
    "stands in for the kernels that go with DeepEP, and DeepEP's buffers are left out of the memory"
)
GATHERED_KEYS = "with --cp, each rank gathers all keys and values, and that is assumed to overlap with nothing"
TWO_SCANS = (
    "with --cp, each linear mixer scans twice so that no rank waits for another's state; a kernel that is written for "
    "this, as fla's is, does less work"
)


def is_fused(call: Call, engine: Engine) -> bool:
    limit = dict(engine.fused_all_reduce).get(call.shape["ranks"], 0)
    return call.op == "all_reduce" and COLLECTIVES[call.op].bytes(call.shape) <= limit


def require_prices(plan: Plan, card: Card) -> None:
    """Without any link table, a warning says that communication is left out."""
    if _uses_deepep(plan) and links.has_links(card.key, plan.rank.parallelism.linked(plan.mode.name).gpus):
        deepep.require_table(card)


def estimated_rows(plan: Plan, card: Card, engine: Engine, network_rate: float | None) -> list[OpRow]:
    """`network_rate` is the bytes per second between nodes."""
    library = plan.mode.all_reduce_library

    # Each look-up reads the user's link table, and most calls are alike.
    @cache
    def priced(call: Call) -> tuple[CallCost, str]:
        op, ranks, stride = COLLECTIVES[call.op], call.shape["ranks"], call.shape.get("stride", 1)
        if isinstance(op, DeepEp):
            ms, source = deepep.call_ms(card.key, _measured_with(engine), call, network_rate)
            return CallCost(ms, source), f"deepep_{deepep.mode_of(call.shape)}"
        name, size_bytes = op.table or op.family, op.bytes(call.shape)
        ms, source = links.group_ms(card.key, name, ranks, stride, size_bytes, network_rate, library)
        cost = CallCost(ms, "extrapolated" if is_fused(call, engine) else source)
        return cost, links.library_of(card.key, name, ranks, library)

    costs = [priced(call)[0] for call in plan.collectives]
    return collective_rows(plan, plan.collectives, costs, lambda call: priced(call)[1])


def notes(plan: Plan, engine: Engine) -> Iterator[str]:
    """What the prices assume."""
    if any(is_fused(call, engine) for call in plan.collectives):
        yield FUSED_ALL_REDUCE
    if plan.rank.parallelism.expert_ranks > 1:
        yield EXPERT_RANKS
    if _uses_deepep(plan):
        yield DEEPEP.format(ENGINES[_measured_with(engine)].name)
    used = {call.op for call in plan.collectives}
    yield from (note for op, note in (("gather_keys", GATHERED_KEYS), ("hand_over", TWO_SCANS)) if op in used)


def _uses_deepep(plan: Plan) -> bool:
    return any(isinstance(COLLECTIVES[call.op], DeepEp) for call in plan.collectives)


def _measured_with(engine: Engine) -> str:
    """vLLM's rows are several times slower than SGLang's, for no known reason, so only vLLM gets them."""
    return "vllm" if engine.name == ENGINES["vllm"].name else "sglang"
