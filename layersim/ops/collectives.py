"""Communication between tensor-parallel ranks. A single rank returns its input, and link tables give the time."""

from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler
from layersim.spec.calls import Shape


def has_ranks() -> bool:
    """Whether this process is connected to real ranks."""
    return dist.is_available() and dist.is_initialized()


def summed(x: Tensor, ranks: int) -> Tensor:
    """The all-reduce inside a fused op, in place. Without real ranks it returns x, as the op does."""
    if has_ranks():
        dist.all_reduce(x := x.contiguous())
    return x


class Collective(Op):
    communicates = True
    crossings: ClassVar[int] = 1
    """How many times it sends its data across the network."""
    table: ClassVar[str] = ""
    """The collective of the link tables that it runs as, if that is not its family."""

    def backward(self, shape: Shape) -> tuple[tuple[str, Shape], ...]:
        """The collectives of its backward pass. Those of TP belong to the blocks' inputs, and are not listed here."""
        return ()


class TpCollective(Collective):
    options: ClassVar = {"value_bytes": BF16}

    @staticmethod
    def reference(x: Tensor, ranks: int) -> Tensor:
        return x

    def outputs(self, x: Tensor, ranks: int) -> Tensor:
        return x

    def shape(self, x: Tensor, ranks: int) -> Shape:
        return self.sized(len(x), width=x.shape[1], ranks=ranks, value_bytes=FP32 if x.dtype == torch.float32 else BF16)

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * shape.get("value_bytes", BF16)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        """The values are small, because a norm that follows must not drop eps. Those in fp32 are mean squares."""
        size = shape.tokens, shape["width"]
        x = make.uniform(*size, high=3e-5) if shape.get("value_bytes", BF16) == FP32 else make.normal(*size, std=2e-3)
        # Real ranks draw alike, as the other arguments of a fused op need, but each must add other values.
        return x.roll(dist.get_rank(), 0) if has_ranks() else x, shape["ranks"]


class AllReduce(TpCollective):
    """The sum of every rank's x [tokens, width]."""

    name, crossings = "all_reduce", 2


class AllGather(TpCollective):
    """Every rank's x [tokens, width], side by side."""

    name = "all_gather"

    def bytes(self, shape: Shape) -> float:
        return shape["ranks"] * super().bytes(shape)


class ReduceScatter(TpCollective):
    """This rank's part of the sum of every rank's x [tokens, width]."""

    name = "reduce_scatter"
