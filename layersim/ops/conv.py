"""The short causal convolution in front of a linear mixer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape


class Conv(Op):
    name = "conv"
    updates = (2,)
    sequential = True

    @staticmethod
    def reference(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Depthwise causal convolution and SiLU of x [tokens, channels], a slice of wider rows.

        weight is [channels, width]. cache [slots, width - 1, channels] holds each sequence's last inputs:
        read it at `batch.slots` where `batch.continues`, and update it. The result is contiguous.
        """
        width = weight.shape[1]
        before = (cache[batch.slots] * batch.continues[:, None, None]).unbind()
        padded = [torch.cat([past, x[rows]]) for past, (_, rows) in zip(before, batch.spans(), strict=True)]
        cache[batch.slots] = torch.stack([sequence[1 - width :] for sequence in padded]).detach()
        mixed = F.conv1d(torch.cat(padded).T[None], weight[:, None], groups=len(weight))[0].T
        # Windows that straddle two sequences are dropped.
        starts = (start + index * (width - 1) for index, start in enumerate(batch.offsets))
        kept = [mixed[start : start + n] for start, n in zip(starts, batch.lengths, strict=False)]
        return F.silu(torch.cat(kept)).contiguous()

    @staticmethod
    def shape(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(x), batch.lengths, channels=x.shape[1], width=weight.shape[1])

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x)

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["channels"] * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (len(shape.lengths) * shape["channels"] * shape["width"],)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        channels, width, batch = shape["channels"], shape["width"], make.batch(shape)
        x = make.normal(shape.tokens, 2 * channels)[:, :channels]
        cache = make.normal(batch.layout.state_slots, width - 1, channels)
        return x, make.normal(channels, width, std=0.5), cache, batch
