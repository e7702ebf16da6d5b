"""How much more work the busiest of the ranks that hold whole experts has than the mean."""

import math
import random
from functools import cache
from statistics import NormalDist, fmean

SHUFFLES = 64
SCALE_ITERATIONS = 64


def busiest_load(routing: str, tokens: int, top_k: int, experts: int, ranks: int) -> float:
    """The choices that the busiest rank's experts get in a layer, over the mean. `tokens` are those of all ranks."""
    mean = tokens * top_k / ranks
    if routing == "balanced":
        return 1.0
    by_chance = _largest_normal(ranks) * math.sqrt((experts - top_k) / (experts - 1) / mean)
    by_skew = _skewed_load(top_k, experts, ranks) - 1 if routing == "skewed" else 0.0
    return min(1 + math.hypot(by_chance, by_skew), ranks * min(1, experts / ranks / top_k))


def busiest_reads(tokens: int, top_k: int, experts: int, ranks: int) -> float:
    """With a random routing, the most experts that any rank has to read in a layer, over the mean."""
    chance = 1 - (1 - top_k / experts) ** tokens
    return min(1 + _largest_normal(ranks) * math.sqrt((1 - chance) / (chance * experts / ranks)), 1 / chance)


def _largest_normal(count: int) -> float:
    """Blom's approximation to the expected largest of several standard normal values."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


@cache
def _skewed_load(top_k: int, experts: int, ranks: int) -> float:
    """A token takes the expert in place n with the chance 1 - exp(-scale / n), and the chances add up to `top_k`."""
    scale, draw, held = float(top_k), random.Random(0), experts // ranks
    for _ in range(SCALE_ITERATIONS):
        chances = [-math.expm1(-scale / place) for place in range(1, experts + 1)]
        scale *= top_k / sum(chances)
    orders = (draw.sample(chances, experts) for _ in range(SHUFFLES))
    busiest = (max(sum(order[first : first + held]) for first in range(0, experts, held)) for order in orders)
    return fmean(busiest) * ranks / sum(chances)
