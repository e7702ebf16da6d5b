"""The embedding lookup and the loss of a training step, with the vocabulary split over the ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.loss import NO_TARGET
from layersim.planning.training.calls import LOSS_REDUCTIONS

Reduce = Callable[[Tensor], Tensor]


def split_lookup(lookup: Callable[..., Tensor], index: int, ids: Tensor, weight: Tensor, first: None) -> Tensor:
    """The ids count over the whole vocabulary, and those that another rank holds give zeros."""
    return lookup(ids % len(weight), weight, first) * (ids // len(weight) == index)[:, None]


def split_loss(
    reduce_max: Reduce, reduce_sum: Reduce, index: int, x: Tensor, weight: Tensor, targets: Tensor
) -> Tensor:
    """The whole model's loss, on every rank."""
    return _SplitCrossEntropy.apply(F.linear(x, weight), targets, index, reduce_max, reduce_sum)


def local_loss(
    loss: Callable[..., Tensor], reduce_max: Reduce, reduce_sum: Reduce, x: Tensor, weight: Tensor, targets: Tensor
) -> Tensor:
    """A fused loss hides its logits, so it covers only this rank's vocabulary. The all-reduces are still timed."""
    for reduce, width in zip((reduce_max, reduce_sum), LOSS_REDUCTIONS, strict=True):
        reduce(x.new_zeros(len(x), width // 2, dtype=torch.float32))
    return loss(x, weight, torch.where(targets == NO_TARGET, targets, targets % len(weight)))


class _SplitCrossEntropy(torch.autograd.Function):
    """Built on `log_softmax`, so that it passes over the logits about as often as the reference does."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, index: int, reduce_max: Reduce, reduce_sum: Reduce
    ) -> Tensor:
        vocab, targets = logits.shape[1], targets[:, None]
        places, mine, counted = targets % vocab, targets // vocab == index, targets != NO_TARGET
        log_shares = logits.float().log_softmax(1)
        own_log_sum = logits[:, :1].float() - log_shares[:, :1]
        top = reduce_max(own_log_sum.clone())
        parts = torch.cat([(own_log_sum - top).exp(), logits.gather(1, places).float() * mine], dim=1)
        total, target_logit = reduce_sum(parts).split(1, dim=1)
        log_sum, weights = top + total.log(), counted / counted.sum()
        ctx.save_for_backward(log_shares, own_log_sum - log_sum, places, mine, weights)
        ctx.dtype = logits.dtype
        return ((log_sum - target_logit) * weights).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        log_shares, log_own_share, places, mine, weights = ctx.saved_tensors
        weights = weights * gradient
        slopes = log_shares.exp().mul_(log_own_share.exp() * weights).scatter_add_(1, places, -weights * mine)
        return slopes.to(ctx.dtype), None, None, None, None
