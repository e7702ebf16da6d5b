"""The ops that read a few earlier tokens: the short causal convolution of a linear mixer, and RWKV's token shift."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Arguments, Op, Rowwise, Sampler, empty
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape


def _with_past(x: Tensor, past: int, cache: Tensor | None, batch: Batch, halo: Tensor | None) -> Tensor:
    """Puts `past` earlier rows before each sequence, and updates the cache."""
    if halo is not None:
        return torch.cat([part for parts in zip(halo, x.split(batch.lengths), strict=True) for part in parts])
    if cache is None:
        return torch.cat([F.pad(sequence, (0, 0, past, 0)) for sequence in x.split(batch.lengths)])
    before = cache[batch.slots] * batch.continues[:, None, None]
    padded = [torch.cat(parts) for parts in zip(before, x.split(batch.lengths), strict=True)]
    cache[batch.slots] = torch.stack([sequence[-past:] for sequence in padded]).detach()
    return torch.cat(padded)


class Conv(Op):
    name = "conv"
    options: ClassVar = {"bias": False, "no_cache": False, "halo": False}
    updates: ClassVar[tuple[int, ...]] = (2,)
    sequential = mixer = long_backward = True

    @staticmethod
    def reference(
        x: Tensor,
        weight: Tensor,
        cache: Tensor | None,
        batch: Batch,
        bias: Tensor | None = None,
        halo: Tensor | None = None,
    ) -> Tensor:
        """Depthwise causal convolution and SiLU of x [tokens, channels], a slice of wider rows.

        weight is [channels, width]. cache [slots, width - 1, channels] holds each sequence's last inputs:
        read it at `batch.slots` where `batch.continues`, and update it. In training cache is None, and zeros precede
        every sequence. bias [channels], if it is passed, is added before the SiLU. The result is contiguous.
        In training with `--cp`, halo [sequences, width - 1, channels] takes the place of those zeros.
        """
        past = weight.shape[1] - 1
        rows = _with_past(x, past, cache, batch, halo)
        mixed = F.conv1d(rows.T[None], weight[:, None], bias, groups=len(weight))[0].T
        # Every other part holds the windows that straddle two sequences.
        parts = mixed.split([size for length in batch.lengths for size in (length, past)][:-1])
        return F.silu(torch.cat(parts[::2])).contiguous()

    def shape(self, x: Tensor, weight: Tensor, cache: Tensor | None, batch: Batch, *further: Tensor | None) -> Shape:
        options = {
            "bias": bool(further) and further[0] is not None,
            "no_cache": cache is None,
            "halo": len(further) > 1,
        }
        return self.sized(len(x), batch.lengths, channels=x.shape[1], width=weight.shape[1], **options)

    def sizes(self, shape: Shape) -> dict[str, int]:
        """A halo adds a few rows to read, which estimates can leave out."""
        return {name: size for name, size in super().sizes(shape).items() if name != "halo"}

    def case(self, shape: Shape) -> tuple[str, ...]:
        """Without a cache, calls with and without a bias are estimated from the same samples."""
        return ("no_cache",) if shape.get("no_cache", 0) else self.options_set(shape)

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["channels"] * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (len(shape.lengths) * shape["channels"] * shape["width"],)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        channels, width, batch = shape["channels"], shape["width"], make.batch(shape)
        x = make.normal(shape.tokens, 2 * channels)[:, :channels]
        cache = None if shape.get("no_cache", 0) else make.normal(batch.layout.state_slots, width - 1, channels)
        args = x, make.normal(channels, width, std=0.5), cache, batch
        bias = make.normal(channels) if shape.get("bias", 0) else None
        if shape.get("halo", 0):
            return *args[:2], None, batch, bias, make.normal(len(batch.pieces), width - 1, channels)
        return args if bias is None else (*args, bias)


class RowConv(Op):
    """The convolution as transformers calls it, with a batch axis."""

    name, variant_of = "row_conv", "conv"
    sequential = mixer = long_backward = True
    bytes, drivers = Conv.bytes, Conv.drivers

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        """`conv` without a cache. The result is [rows, length, channels], as `batch.in_rows` gives, of any strides."""
        return batch.in_rows(Conv.reference(x, weight, None, batch, bias))

    def shape(self, x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Shape:
        return Shape.of(len(x), batch.lengths, channels=x.shape[1], width=weight.shape[1], bias=bias is not None)

    def outputs(self, x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        return batch.in_rows(empty(x))

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        x, weight, _, batch, *bias = Conv().sample(shape, make)
        return x, weight, bias[0] if shape["bias"] else None, batch


class TokenShift(Rowwise):
    name, axes = "token_shift", ("hidden",)
    options: ClassVar = {"no_cache": False}
    updates = (1,)
    sequential = True

    @staticmethod
    def reference(x: Tensor, cache: Tensor | None, batch: Batch) -> Tensor:
        """For each row of x [tokens, hidden], the one before it in its sequence, or zeros.

        cache [slots, hidden] holds each sequence's last row: read it where `batch.continues`, and update it.
        In training cache is None.
        """
        before = x.roll(1, dims=0)
        if cache is None:
            return before.masked_fill((batch.positions == 0)[:, None], 0)
        before[batch.cu_seqlens[:-1]] = cache[batch.slots] * batch.continues[:, None]
        cache[batch.slots] = x.detach()[batch.last_rows]
        return before

    def shape(self, x: Tensor, cache: Tensor | None, batch: Batch) -> Shape:
        return self.sized(len(x), batch.lengths, hidden=x.shape[1], no_cache=cache is None)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        x, batch = make.normal(shape.tokens, shape["hidden"]), make.batch(shape)
        return x, None if shape.get("no_cache", 0) else make.normal(batch.layout.state_slots, shape["hidden"]), batch
