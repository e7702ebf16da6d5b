"""What every block shares: its way to the ops, its parameters and its cache."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from layersim.blocks.context import MATRIX_STD, BuildContext, Ops, Runner, run_reference
from layersim.blocks.fp8 import Fp8Matrix, Fp8Ops, PaddedOps, Reader
from layersim.blocks.training.cacheless import CachelessOps
from layersim.ops.batch import Layout
from layersim.spec.models.robot import VlaConfig

__all__ = ["MATRIX_STD", "Block", "BuildContext", "Ops", "Runner", "run_reference"]


def _ops(context: BuildContext, name: str, feeds: Reader) -> Ops:
    if context.training:
        return CachelessOps(context, name)
    if context.precision.scaling is None:
        return Ops(context, name)
    padded = context.precision.scaling == "tensor" and isinstance(context.rank.config, VlaConfig)
    return (PaddedOps if padded else Fp8Ops)(context, name, feeds)


class Block(nn.Module):
    """Parameters are left uninitialised until `initialise`, so that a block can be built on the meta device."""

    reads: ClassVar[Reader] = "fp8"
    """How it wants its input in an FP8 model."""

    def __init__(self, context: BuildContext, name: str, feeds: Reader = "fp8") -> None:
        super().__init__()
        self.context, self.name, self.ops = context, name, _ops(context, name, feeds)

    def quantised(self) -> list[Fp8Matrix]:
        return [child for child in self.children() if isinstance(child, Fp8Matrix)]

    def initialise(self, generator: torch.Generator) -> None:
        for parameter in self.parameters(recurse=False):
            parameter.normal_(0, MATRIX_STD, generator=generator)
        for matrix in self.quantised():
            matrix.initialise(generator)

    def revalue(self) -> None:
        """Follows a change of the context's gates or routing."""

    def allocate(self, layout: Layout) -> None:
        """Makes the caches for a step's sequences."""

    def fill(self) -> None:
        """Gives the caches their first values."""

    def caches(self) -> dict[str, list[Tensor]]:
        """What lasts between chunks, under `state` or `kv`."""
        return {}

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.context.rank.tp == 1 else self.ops.all_reduce(x, self.context.rank.tp)
