"""Mamba2's causal convolution, which has a bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.ops.conv import Conv
from layersim.spec.calls import Shape


class ConvBias(Op):
    name, variant_of = "conv_bias", "conv"
    updates = (3,)
    sequential = True
    bytes, drivers = Conv.bytes, Conv.drivers

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """`conv`, with bias [channels] added before the SiLU."""
        past = weight.shape[1] - 1
        before = cache[batch.slots] * batch.continues[:, None, None]
        padded = [torch.cat(parts) for parts in zip(before, x.split(batch.lengths), strict=True)]
        cache[batch.slots] = torch.stack([sequence[-past:] for sequence in padded]).detach()
        mixed = F.conv1d(torch.cat(padded).T[None], weight[:, None], bias, groups=len(weight))[0].T
        # Every other part holds the windows that straddle two sequences.
        parts = mixed.split([size for length in batch.lengths for size in (length, past)][:-1])
        return F.silu(torch.cat(parts[::2])).contiguous()

    @staticmethod
    def shape(x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return Conv.shape(x, weight, cache, batch)

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        x, weight, cache, batch = Conv().sample(shape, make)
        return x, weight, make.normal(shape["channels"]), cache, batch
