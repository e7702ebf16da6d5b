"""Attention over gathered keys, by a kernel whose causal mask cannot follow a prefix. Ring attention does the same."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layersim.ops.batch import Batch


class Kernels(NamedTuple):
    """They take [1, heads, tokens, dim]."""

    forward: Callable[..., tuple[Any, ...]]
    """From q, k, v and `causal`, to the result, the log of each softmax's sum, and what else `backward` needs."""
    backward: Callable[..., tuple[Tensor, ...]]
    """From the gradient, q, k, v, `causal` and the results of `forward`, to the gradients of q, k and v."""


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return tuple(torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal))


def _cudnn_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, *results: Any) -> Any:
    out, log_sums, *lengths, seed, offset, _ = results
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    return backward(gradient, q, k, v, out, log_sums, seed, offset, None, *lengths, 0.0, causal)


CUDNN = Kernels(_cudnn_forward, _cudnn_backward)


def gathered_attention(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
    """Each piece attends causally to its own keys and fully to its prefix, and the two softmaxes are then merged."""
    return _InBlocks.apply(q, k, v, batch, kernels)


def _heads_first(x: Tensor, rows: slice) -> Tensor:
    return x[None, rows].transpose(1, 2)


def _blocks(batch: Batch) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Each piece's rows of q, and its blocks of keys, each with whether it is causal."""
    for piece, rows in batch.spans():
        start = batch.kv_start(piece)
        own = start + piece.prefix
        yield rows, [(slice(own, own + piece.length), True), *[(slice(start, own), False)] * bool(piece.prefix)]


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, batch: Batch, kernels: Kernels) -> Tensor:
        out, log_sums, ctx.further = q.new_empty(q.shape), [], []
        for rows, blocks in _blocks(batch):
            found = [
                kernels.forward(_heads_first(q, rows), _heads_first(k, keys), _heads_first(v, keys), causal)
                for keys, causal in blocks
            ]
            (own, own_sums, *_), (past, past_sums, *_) = found[0], found[-1]
            share = (past_sums - own_sums).sigmoid().reshape(*own.shape[:3], 1)
            torch.lerp(own, past, share.to(q.dtype), out=_heads_first(out, rows))
            log_sums.append(torch.logaddexp(own_sums, past_sums) if len(found) > 1 else own_sums)
            ctx.further.append([each[2:] for each in found])
        ctx.save_for_backward(q, k, v, out, *log_sums)
        ctx.batch, ctx.kernels = batch, kernels
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """With the merged result and sums, a kernel gives its block's exact share of each gradient."""
        q, k, v, out, *log_sums = ctx.saved_tensors
        gradient, totals = gradient.contiguous(), [x.new_zeros(x.shape) for x in (q, k, v)]
        for (rows, blocks), sums, further in zip(_blocks(ctx.batch), log_sums, ctx.further, strict=True):
            for (keys, causal), rest in zip(blocks, further, strict=True):
                spans = rows, keys, keys
                inputs = map(_heads_first, (gradient, q, k, v), (rows, *spans))
                shares = ctx.kernels.backward(*inputs, causal, _heads_first(out, rows), sums, *rest)
                for total, span, share in zip(totals, spans, shares, strict=True):
                    _heads_first(total, span).add_(share)
        return *totals, None, None
