"""The time of any step of a stream, interpolated between a few steps that are measured or estimated."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from layersim.ops import OPS
from layersim.ops.decode.base import DecodeOp
from layersim.serving.scheduler import Step
from layersim.spec.engines import LARGEST_GRAPH, Engine, graph_tokens
from layersim.spec.models.config import ModelConfig
from layersim.spec.request.decoding import MAX_RUNNING
from layersim.spec.request.exchanges import check_low_latency, most_pass_tokens
from layersim.spec.request.options import Request
from layersim.spec.request.parallelism import GATHERED, ONE_GPU, Parallelism
from layersim.spec.request.workload import Piece
from layersim.spec.results.step import OpRow, Result

PROMPT_TOKENS = (32, 128, LARGEST_GRAPH)
"""Above these, each prefill anchor has twice the tokens of the one before."""
CONTEXT_RATIO = 4
"""The most by which two neighbouring contexts differ. Attention's time is nearly linear between them."""
NARROW = 1.15
"""Contexts that differ by less than this factor are all priced at their mean."""
KNOWN_STEPS = 4096
PER_SEQUENCE = {op.family for op in OPS.values() if isinstance(op, DecodeOp)}
GATHERED_OPS = "dispatch", "moe", "moe_sum", "combine"

Part = Literal["sequences", "tokens", "experts"]
"""The parts of a step's rows. `sequences` has the head, the drafter and decode's mixers; `tokens` has the rest.

Where replicas share experts, `experts` has the rows that follow the tokens of them all.
"""


class Anchor(NamedTuple):
    """A step that is measured or estimated."""

    mode: str
    seqlens: tuple[int, ...]
    prefix: int = 0


Weights = list[tuple[Anchor, Part, float]]


def part_of(row: OpRow, mode: str, layout: Parallelism = ONE_GPU) -> Part:
    """With DeepEP, a rank sends and sums its own tokens, so the replica with the most sets the time of that."""
    mixes = mode == "decode" and not PER_SEQUENCE.isdisjoint(row.op.split("+"))
    own = row.block == "head" or row.block.split(".")[0] == "mtp" or mixes
    shared = GATHERED_OPS if layout.all2all == GATHERED else ("moe",)
    of_all = layout.joined_replicas > 1 and any(op in shared for op in row.op.split("+"))
    return "sequences" if own else "experts" if of_all else "tokens"


def most_decoding(request: Request) -> int:
    """The most requests that a replica can run, if its decode steps are to stay within their exchange's limit."""
    assert request.stream
    tokens = most_pass_tokens(request.rank.parallelism, decode=True)
    if tokens is None or tokens >= request.stream.token_budget:
        return MAX_RUNNING
    return min(MAX_RUNNING, tokens // (1 + request.drafts.count))


class Anchors:
    """The steps between which those of a stream are interpolated. Only those that the run reaches are evaluated."""

    def __init__(self, request: Request, most_running: int) -> None:
        assert request.stream
        stream, self.prefix, self.width = request.stream, request.prefix, 1 + request.drafts.count
        self.usual, self.longest, budget = round(stream.input.mean), stream.input.most, stream.token_budget
        doubled = (LARGEST_GRAPH << shift for shift in range(1, budget.bit_length()))
        self.tokens = _up_to(budget, *PROMPT_TOKENS, *doubled, self.usual - self.prefix)
        powers = (1 << shift for shift in range(most_running.bit_length()))
        self.batches = _up_to(min(most_running, -(-budget // self.width)), *powers)
        low, high = stream.input.least + 1, stream.input.most + max(1, stream.output.most - 1)
        gaps = math.ceil(math.log(high / low, CONTEXT_RATIO)) if high > NARROW * low else 0
        spread = (round(low * (high / low) ** (gap / max(1, gaps))) for gap in range(gaps + 1))
        self.contexts = sorted(set(spread)) if gaps else [(low + high) // 2]
        self.padded = [self._padded(batch) for batch in self.batches]
        self.prefill, self.decode = cache(self._prefill), cache(self._decode)

    def weights(self, step: Step) -> Weights:
        """In a mixed step, the decoding sequences add their tokens to the prefill, and bring their own mixers."""
        found: Weights = []
        if step.decoding:
            for at, share in _between(self.batches, step.decoding):
                found += [(anchor, "sequences", share * n) for anchor, n in self._at_context(at, step.context)]
        if not step.prompts:
            for at, share in _between(self.padded, self._padded(step.decoding)):
                found += [(anchor, "tokens", share * n) for anchor, n in self._at_context(at, step.context)]
            return found
        tokens = sum(piece.length for piece in step.prompts) + step.decoding * self.width
        parts: tuple[Part, ...] = ("tokens",) if step.decoding else ("tokens", "sequences")
        for at, share in _between(self.tokens, tokens):
            anchors, depths = self.prefill(self.tokens[at])
            for which, weight in _between(depths, _keys(step.prompts) / tokens):
                found += [(anchors[which], part, share * weight) for part in parts]
        return found

    def every(self) -> list[Anchor]:
        prefills = [anchor for tokens in self.tokens for anchor in self.prefill(tokens)[0]]
        return prefills + [self.decode(batch, context) for batch in self.batches for context in self.contexts]

    def largest_prefill(self) -> Anchor:
        return self.prefill(self.tokens[-1])[0][0]

    def largest_decode(self) -> Anchor:
        return self.decode(self.batches[-1], self.contexts[-1])

    def _padded(self, batch: int) -> int:
        return graph_tokens(batch * self.width, self.width)

    def _at_context(self, at: int, context: float) -> Iterator[tuple[Anchor, float]]:
        return ((self.decode(self.batches[at], self.contexts[i]), n) for i, n in _between(self.contexts, context))

    def _decode(self, batch: int, context: int) -> Anchor:
        return Anchor("decode", (context,) * batch)

    def _prefill(self, tokens: int) -> tuple[list[Anchor], list[float]]:
        """The anchors with this many tokens, and the mean number of keys that a token attends to in each.

        The first holds whole prompts of the usual length. A second holds the end of the longest prompt, if its tokens
        attend to clearly more keys.
        """
        each = max(self.usual - self.prefix, -(-tokens // MAX_RUNNING))
        lengths = [each] * (tokens // each) + [tokens % each] * bool(tokens % each)
        anchors = [Anchor("prefill", tuple(self.prefix + length for length in lengths), self.prefix)]
        if tokens < self.longest - self.prefix:
            anchors.append(Anchor("prefill", (self.longest,), self.longest - tokens))
        pieces = ([Piece(0, anchor.prefix, end - anchor.prefix) for end in anchor.seqlens] for anchor in anchors)
        depths = [_keys(own) / tokens for own in pieces]
        return (anchors, depths) if depths[-1] > NARROW * depths[0] else (anchors[:1], depths[:1])


@dataclass
class Prices:
    """Prices steps, and adds up how much of each anchor a run has used."""

    request: Request
    anchors: Anchors
    result_of: Callable[[Anchor], Result]
    decode_engine: Engine
    dense: bool

    def __post_init__(self) -> None:
        self.used = defaultdict[tuple[Anchor, Part], float](float)
        self.host_ms = self.host_bound_ms = 0.0
        self._joined = self.request.rank.parallelism.joined_replicas > 1
        self._known = lru_cache(maxsize=KNOWN_STEPS)(self._price)
        self._part_ms = cache(lambda anchor, part: sum(row.ms * n for row, n in self.rows(anchor, part)))

    def rows(self, anchor: Anchor, part: Part) -> Iterator[tuple[OpRow, float]]:
        """A part's rows with their factors. The drafter runs over the prompts too, as one more layer of its kind."""
        config, factors = self.request.config, {}
        if anchor.mode == "prefill" and self.request.drafts.count and isinstance(config, ModelConfig):
            counts = Counter(name for layer in config.layer_list() for name in layer)
            factors = {name: 1 + 1 / counts[name] for name in config.mtp_layer()}
        layout = self.request.rank.parallelism
        rows = (row for row in self.result_of(anchor).ops if part_of(row, anchor.mode, layout) == part)
        return ((row, factors.get(row.block, 1.0)) for row in rows)

    def busy_ms(self, used: Mapping[tuple[Anchor, Part], float]) -> float:
        """The GPU's time for the steps that a run, perhaps another one, has `used`."""
        return sum(weight * self._part_ms(*key) for key, weight in used.items())

    def step_ms(self, step: Step) -> float:
        """The host prepares a step while the GPU runs the one before, so the slower of the two sets the pace."""
        return max(self._priced(step)[1:])

    def add(self, step: Step) -> None:
        weights, gpu_ms, host_ms = self._priced(step)
        self.host_ms += step.repeats * host_ms
        self.host_bound_ms += step.repeats * max(0.0, host_ms - gpu_ms)
        for anchor, part, weight in weights:
            self.used[anchor, part] += step.repeats * weight

    def _weights(self, step: Step) -> Weights:
        """Shared experts get the tokens of all their replicas. In a CUDA graph, each pads to the one with the most."""
        found = of_mean = self.anchors.weights(step)
        if not self._joined:
            return found
        width = self.anchors.width
        tokens = sum(piece.length for piece in step.prompts) + step.decoding * width
        if step.mean_tokens and not (self.decode_engine.graph_tokens and tokens <= LARGEST_GRAPH):
            mean = math.ceil(step.mean_tokens)
            like = Step((), -(-mean // width), step.context)
            of_mean = self.anchors.weights(Step((Piece(0, 0, mean),), 0, 0) if step.prompts else like)
        shared: Weights = [(anchor, "experts", weight) for anchor, part, weight in of_mean if part == "tokens"]
        return shared + found

    def _priced(self, step: Step) -> tuple[Weights, float, float]:
        """Looks the step up without the fields that cannot change its price, so that more steps hit the cache."""
        context = step.context if len(self.anchors.contexts) > 1 else 0
        return self._known(Step(step.prompts, step.decoding, context, 1, step.mean_tokens))

    def _price(self, step: Step) -> tuple[Weights, float, float]:
        """The step's weights, the GPU's time and the host's."""
        if not step.prompts:
            check_low_latency(self.request.rank.parallelism, "serve", True, step.decoding * self.anchors.width)
        weights = self._weights(step)
        gpu_ms = sum([weight * self._part_ms(anchor, part) for anchor, part, weight in weights])
        return weights, gpu_ms, self._host_ms(step, weights[-1][0])

    def _host_ms(self, step: Step, largest: Anchor) -> float:
        """Launches jump where a step outgrows the CUDA graphs, so they are not interpolated.

        Outside a graph they are the largest anchor's, with the work for its sequences replaced by that for the step's.
        """
        engine, drafts = self.decode_engine, self.request.drafts.count

        def decode_ms(sequences: int, drafts: int) -> float:
            return engine.decode_launches(sequences * (1 + drafts), drafts, self.dense) * engine.host_us / 1e3

        own_ms = decode_ms(step.decoding, drafts)
        if not step.prompts and engine.graph_tokens and step.decoding * (1 + drafts) <= LARGEST_GRAPH:
            return own_ms
        anchors_ms = decode_ms(0, 0) if step.prompts else decode_ms(len(largest.seqlens), drafts)
        return self.result_of(largest).host_ms - anchors_ms + own_ms


def _up_to(most: int, *sizes: int) -> list[int]:
    return sorted({most, *(size for size in sizes if size < most)})


def _keys(pieces: Iterable[Piece]) -> float:
    """The keys that all these tokens attend to."""
    return sum(piece.length * (piece.prefix + piece.length / 2) for piece in pieces)


def _between(grid: Sequence[float], value: float) -> list[tuple[int, float]]:
    """The positions of the points around `value`, with their weights in a linear interpolation."""
    above = bisect_left(grid, value)
    if above in (0, len(grid)) or grid[above] == value:
        return [(min(above, len(grid) - 1), 1.0)]
    share = (value - grid[above - 1]) / (grid[above] - grid[above - 1])
    return [(above - 1, 1 - share), (above, share)]
