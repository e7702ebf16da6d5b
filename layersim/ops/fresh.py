"""Training's forms of the ops that prefill ties to a cache or a vocabulary mask. Every sequence starts in the call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.ops.conv import Conv
from layersim.ops.rwkv import TokenShift
from layersim.spec.calls import Shape


class Lookup(Op):
    name, variant_of = "lookup", "embedding"

    @staticmethod
    def reference(ids: Tensor, weight: Tensor) -> Tensor:
        """The rows ids [tokens] of weight [vocab, hidden]."""
        return F.embedding(ids, weight)

    @staticmethod
    def shape(ids: Tensor, weight: Tensor) -> Shape:
        return Shape.of(len(ids), hidden=weight.shape[1], vocab=len(weight))

    @staticmethod
    def outputs(ids: Tensor, weight: Tensor) -> Tensor:
        return empty(weight, len(ids), weight.shape[1])

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["hidden"] * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The gradient has a row for every word."""
        return (shape["vocab"] * shape["hidden"],)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        return shape["vocab"] * shape["hidden"], shape.tokens * shape["hidden"]

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        vocab = shape["vocab"]
        return make.uniform(shape.tokens, high=vocab - 1).long(), make.normal(vocab, shape["hidden"])


class FreshConv(Op):
    name, variant_of = "fresh_conv", "conv"
    sequential = True
    bytes, drivers = Conv.bytes, Conv.drivers

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        """`conv_bias` with zeros before every sequence, and an optional bias."""
        past = weight.shape[1] - 1
        padded = torch.cat([F.pad(sequence, (0, 0, past, 0)) for sequence in x.split(batch.lengths)])
        mixed = F.conv1d(padded.T[None], weight[:, None], bias, groups=len(weight))[0].T
        # Every other part holds the windows that straddle two sequences.
        parts = mixed.split([size for length in batch.lengths for size in (length, past)][:-1])
        return F.silu(torch.cat(parts[::2])).contiguous()

    @staticmethod
    def shape(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Shape:
        return Shape.of(len(x), batch.lengths, channels=x.shape[1], width=weight.shape[1], bias=bias is not None)

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        x, weight, _, batch = Conv().sample(shape, make)
        return x, weight, make.normal(shape["channels"]) if shape["bias"] else None, batch


class FreshShift(Op):
    name, variant_of = "fresh_shift", "token_shift"
    sequential = True
    bytes = TokenShift.bytes

    @staticmethod
    def reference(x: Tensor, batch: Batch) -> Tensor:
        """For each row of x [tokens, hidden], the one before it in its sequence, or zeros."""
        return x.roll(1, dims=0).masked_fill((batch.positions == 0)[:, None], 0)

    @staticmethod
    def shape(x: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(x), batch.lengths, hidden=x.shape[1])

    @staticmethod
    def outputs(x: Tensor, batch: Batch) -> Tensor:
        return empty(x)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, shape["hidden"]), make.batch(shape)
