"""Cuts a model into pipeline stages, and gives each stage its part of the step's work."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from layersim.ops import OPS
from layersim.planning.plan import Plan
from layersim.planning.training.schedule import StageTime
from layersim.spec.request.training import FORWARD, OPTIMIZER

EMBEDDING, HEAD = "embedding", "head"
FLOPS_PER_BYTE = 200
"""About what a card computes in the time that it moves one byte."""


@dataclass(frozen=True)
class Stage:
    layers: range
    shares: Mapping[str, float]
    """For each block name, the part of the model's blocks of that name that the stage holds."""
    layer_share: float
    stages: int

    def over_mean(self, block: str) -> float:
        """The stage's work in a block over that of the mean stage, which is what a plan counts."""
        return self.stages * self.shares.get(block, self.layer_share)

    def time(self, work: Iterable[tuple[str, str, float]], micro_batches: int) -> StageTime:
        """Each part of `work` is a block, a phase and the mean stage's total for them over the step."""
        phases = defaultdict[str, float](float)
        for block, phase, amount in work:
            phases[phase] += amount * self.over_mean(block)
        forward, tail = phases.pop(FORWARD, 0.0), phases.pop(OPTIMIZER, 0.0)
        return StageTime(forward / micro_batches, sum(phases.values()) / micro_batches, tail)


def stages_of(plan: Plan) -> list[Stage]:
    """The cuts balance FLOPs and bytes, and not the times, so that they stay in place when kernels are compared."""
    count, layers = plan.rank.parallelism.pp, [list(layer) for layer in plan.rank.config.layer_list()]
    layers[0].append(EMBEDDING)
    layers[-1].append(HEAD)
    blocks, work = Counter(name for layer in layers for name in layer), defaultdict[str, float](float)
    for call in plan.block_calls:
        op = OPS[call.op]
        work[call.block] += plan.scales[call.block] * (op.flops(call.shape) + FLOPS_PER_BYTE * op.bytes(call.shape))

    def stage(own: range) -> Stage:
        held = Counter(name for at in own for name in layers[at])
        return Stage(own, {name: held[name] / total for name, total in blocks.items()}, len(own) / len(layers), count)

    costs = [round(sum(work[name] / blocks[name] for name in layer)) for layer in layers]
    return list(map(stage, _balanced_once(tuple(costs), count)))


def balanced(costs: Sequence[int], parts: int) -> list[range]:
    """Cuts the costs into runs whose largest sum is least. Ties go to the more even cuts."""
    sums = list(accumulate(costs, initial=0))
    # For each end, the best cuts up to it: their largest sum, their sum of squares, and the cuts themselves.
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for part in range(1, parts + 1):
        best = {
            end: min(
                (max(largest, sums[end] - sums[start]), squares + (sums[end] - sums[start]) ** 2, (*cuts, end))
                for start, (largest, squares, cuts) in best.items()
                if start < end
            )
            for end in range(part, len(costs) - (parts - part) + 1)
        }
    return [range(start, end) for start, end in pairwise(best[len(costs)][2])]


_balanced_once = lru_cache(maxsize=256)(balanced)
