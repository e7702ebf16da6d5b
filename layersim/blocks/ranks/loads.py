"""Router logits that give the experts the loads which were asked for."""

import torch
from torch import Tensor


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
