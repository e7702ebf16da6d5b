"""How tokens fall on experts: the routings that can be forced, and the load of the busiest expert rank."""

import math
import random
from functools import cache
from statistics import NormalDist, fmean

import torch
from torch import Tensor

SHUFFLES = 64


def forced_logits(routing: str, like: Tensor, top_k: int, held: int) -> Tensor:
    """`balanced` gives all experts equal loads; `skewed` draws them by Zipf's law, in a shuffled order.

    The first `held` experts are the busiest group: a step waits for its slowest rank, and rank 0 is the one timed.
    """
    (tokens, experts), device = like.shape, like.device
    generator = torch.Generator(device).manual_seed(0)
    if routing == "balanced":
        places = torch.randperm(tokens, generator=generator, device=device)
        turns = (places[:, None] * top_k + torch.arange(top_k, device=device)) % experts
        return torch.zeros_like(like).scatter(1, turns, 4.0)
    groups = torch.randperm(experts, generator=generator, device=device).add(1).reciprocal().view(-1, held)
    popularity = groups[groups.sum(dim=1).argsort(descending=True)].flatten().log()
    gumbel = -torch.empty(tokens, experts, device=device).exponential_(generator=generator).log()
    return (popularity + gumbel).to(like.dtype)


def typical_logits(routing: str, like: Tensor, top_k: int, held: int) -> Tensor:
    """One random draw stands for all layers, so the first `held` experts are those with the most usual load."""
    if routing != "random":
        return forced_logits(routing, like, top_k, held)
    generator = torch.Generator(like.device).manual_seed(0)
    logits = torch.randn(like.shape, generator=generator, device=like.device).to(like.dtype)
    counts = logits.topk(top_k).indices.flatten().bincount(minlength=like.shape[1])
    runs = torch.cat([counts, counts[: held - 1]]).unfold(0, held, 1)
    loads = torch.stack([runs.sum(1), (runs > 0).sum(1)]).float()
    return logits.roll(-int((loads / loads.mean(1, keepdim=True) - 1).abs().sum(0).argmin()), 1)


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
    for _ in range(SHUFFLES):
        chances = [-math.expm1(-scale / place) for place in range(1, experts + 1)]
        scale *= top_k / sum(chances)
    orders = (draw.sample(chances, experts) for _ in range(SHUFFLES))
    busiest = (max(sum(order[first : first + held]) for first in range(0, experts, held)) for order in orders)
    return fmean(busiest) * ranks / sum(chances)
