"""What one rank of the whole model holds in inference."""

from collections import Counter

from layersim.ops.batch import PAGE_TOKENS
from layersim.planning.plan import Plan
from layersim.spec.cards import GIB
from layersim.spec.engines import Engine
from layersim.spec.results.step import Memory


def inference_memory(plan: Plan, engine: Engine, activation_bytes: float) -> Memory:
    total = plan.total
    hybrid = engine.hybrid_pages and total.state_bytes and total.kv_bytes
    parts = total.weight_bytes, *(_in_hybrid_pages(plan) if hybrid else (total.state_bytes, total.kv_bytes))
    return Memory(*(size / GIB for size in (*parts, activation_bytes, sum(parts) + activation_bytes)))


def _in_hybrid_pages(plan: Plan) -> tuple[float, float]:
    """The bytes of the states and of the KV cache, when pages grow until one holds a sequence's state in one layer."""
    layers = Counter(name for layer in plan.rank.config.layer_list() for name in layer)
    sequences = len(plan.seqlens)

    def rows(page: int) -> int:
        return sum(-(-length // page) * page for length in plan.seqlens)

    states = {
        name: held.state_bytes / layers[name] / sequences for name, held in plan.whole.items() if held.state_bytes
    }
    token_bytes = max(held.kv_bytes / layers[name] for name, held in plan.whole.items() if held.kv_bytes)
    token_bytes /= rows(PAGE_TOKENS)
    page = int(-(-max(states.values()) // (PAGE_TOKENS * token_bytes))) * PAGE_TOKENS
    state_pages = sequences * sum(layers[name] for name in states)
    return state_pages * page * token_bytes, plan.total.kv_bytes * rows(page) / rows(PAGE_TOKENS)
