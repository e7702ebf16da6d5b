"""Communication between tensor-parallel ranks. A lone rank passes its own part on; link tables give the time."""

from typing import ClassVar

import torch
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op
from layersim.spec.calls import Shape


class Collective(Op):
    @staticmethod
    def reference(x: Tensor, ranks: int) -> Tensor:
        return x

    outputs = reference
    options: ClassVar = {"value_bytes": BF16}

    @staticmethod
    def shape(x: Tensor, ranks: int) -> Shape:
        wide = {"value_bytes": FP32} if x.dtype == torch.float32 else {}
        return Shape.of(len(x), (), (), width=x.shape[1], ranks=ranks, **wide)


class AllReduce(Collective):
    """The sum of every rank's x [tokens, width]."""

    name = "all_reduce"

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * shape.get("value_bytes", BF16)


class AllGather(Collective):
    """Every rank's x [tokens, width], side by side."""

    name = "all_gather"

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["width"] * shape["ranks"] * shape.get("value_bytes", BF16)
