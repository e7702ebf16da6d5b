"""Communication between tensor-parallel ranks. A lone rank passes its own part on; link tables give the time."""

from torch import Tensor

from layersim.ops.base import BF16, Op
from layersim.spec.calls import Shape


class Collective(Op):
    @staticmethod
    def reference(x: Tensor, ranks: int) -> Tensor:
        return x

    outputs = reference

    @staticmethod
    def shape(x: Tensor, ranks: int) -> Shape:
        return Shape.of(len(x), width=x.shape[1], ranks=ranks)


class AllReduce(Collective):
    """The sum of every rank's x [tokens, width]."""

    name = "all_reduce"

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * BF16


class AllGather(Collective):
    """Every rank's x [tokens, width], side by side."""

    name = "all_gather"

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * shape["ranks"] * BF16
