"""What one rank of the whole model holds in inference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from layersim.ops.batch import PAGE_TOKENS
from layersim.planning.plan import Plan
from layersim.spec.cards import GIB
from layersim.spec.engines import Engine
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.precision import MTP
from layersim.spec.results.step import Memory


@dataclass(frozen=True)
class CachePages:
    """The caches that an engine gives to a sequence, over all layers."""

    state_bytes: int
    page_tokens: int
    page_bytes: int
    """One page of every layer that keeps all tokens."""
    windows: tuple[tuple[int, int], ...] = ()
    """Each sliding window, and the bytes of one page of every layer that has it."""

    def kv_bytes(self, tokens: int) -> int:
        """A window seldom starts where a page does, so it spans one more."""
        pages = self._pages(tokens)
        return pages * self.page_bytes + sum(min(pages, self._pages(n) + 1) * size for n, size in self.windows)

    def sequence_bytes(self, tokens: int) -> int:
        return self.state_bytes + self.kv_bytes(tokens)

    def in_flight_bytes(self, lengths: Sequence[int], pass_tokens: int) -> int:
        """What the layers with windows hold besides: a pass writes all its tokens before the old ones are freed."""
        total = 0
        for window, size in self.windows:
            beyond = sum(max(0, self._pages(length) - self._pages(window) - 1) for length in lengths)
            total += min(beyond, pass_tokens // self.page_tokens) * size
        return total

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


def cache_pages(plan: Plan, engine: Engine) -> CachePages:
    """With `hybrid_pages`, a page grows until it holds one layer's state, and each state takes a whole page."""
    total, layout = plan.total, plan.layout
    token_bytes = {window: size / layout.used_kv_rows for window, size in _kv_bytes_by_window(plan, engine).items()}

    def pages_of(state_bytes: int, page: int) -> CachePages:
        sizes = {window: round(page * size) for window, size in token_bytes.items()}
        return CachePages(state_bytes, page, sizes.pop(0, 0), tuple(sizes.items()))

    if not _is_hybrid(plan, engine):
        return pages_of(total.state_bytes // len(plan.seqlens), PAGE_TOKENS)
    layers = Counter(name for layer in plan.rank.config.layer_list() for name in layer)
    states = {name: held.state_bytes / layers[name] for name, held in plan.whole.items() if held.state_bytes}
    row_bytes = max(held.kv_bytes / (layers[name] or 1) for name, held in plan.whole.items()) / layout.used_kv_rows
    page = int(-(-max(states.values()) / (layout.state_slots - 1) // (PAGE_TOKENS * row_bytes))) * PAGE_TOKENS
    state_pages = (1 + layout.drafts) * sum(layers[name] for name in states)
    return pages_of(round(state_pages * page * row_bytes), page)


def _windows(plan: Plan) -> dict[str, int]:
    """The window of each block that has a KV cache, or 0 if it keeps all tokens."""
    config = plan.rank.config
    specs = config.blocks if isinstance(config, ModelConfig) else {}
    cached = (name for name, held in plan.whole.items() if held.kv_bytes)
    return {name: getattr(specs.get(name.removeprefix(MTP)), "window", None) or 0 for name in cached}


def _kv_bytes_by_window(plan: Plan, engine: Engine) -> dict[int, float]:
    """The bytes that all tokens would take. vLLM pages layers of one window in equal groups, and pads the last."""
    counts = Counter(name for layer in plan.rank.config.layer_list() for name in layer)
    sizes, layers = Counter[int](), Counter[int]()
    for name, window in _windows(plan).items():
        sizes[window] += plan.whole[name].kv_bytes
        layers[window] += counts[name] or 1
    if len(layers) < 2 or not engine.hybrid_pages:
        return dict(sizes)
    fewest, most = min(layers.values()), max(layers.values())
    group = most if most < 1.5 * fewest else fewest
    return {window: sizes[window] / count * -(-count // group) * group for window, count in layers.items()}


def inference_memory(plan: Plan, engine: Engine, activation_bytes: float) -> Memory:
    total = plan.total
    state_bytes, kv_bytes = total.state_bytes, total.kv_bytes
    if _is_hybrid(plan, engine) or any(_windows(plan).values()):
        pages, lengths = cache_pages(plan, engine), plan.layout.seqlens
        state_bytes, kv_bytes = len(lengths) * pages.state_bytes, sum(map(pages.kv_bytes, lengths))
        # The first call reads the tokens of the first pass, which is the largest.
        kv_bytes += pages.in_flight_bytes(lengths, plan.calls[0].shape.tokens)
    return memory_of(total.weight_bytes, state_bytes, kv_bytes, activation_bytes)


def memory_of(*part_bytes: float) -> Memory:
    """Takes the bytes of the weights, the states, the KV cache and the activations."""
    return Memory(*(size / GIB for size in (*part_bytes, sum(part_bytes))))


def _is_hybrid(plan: Plan, engine: Engine) -> bool:
    total = plan.total
    return bool(engine.hybrid_pages and total.state_bytes and total.kv_bytes)
