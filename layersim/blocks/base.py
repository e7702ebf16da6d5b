"""The base class of blocks, which holds a block's ops, parameters and caches."""

import torch
from torch import Tensor, nn

from layersim.blocks.context import MATRIX_STD, BuildContext, Ops, Reader, Runner, run_reference
from layersim.blocks.four_bit import FourBitOps
from layersim.blocks.fp8 import Fp8Ops, QuantisedMatrix
from layersim.ops.batch import Layout
from layersim.spec.models.precision import SCALINGS

__all__ = ["MATRIX_STD", "Block", "BuildContext", "Ops", "Runner", "run_reference"]


class Block(nn.Module):
    """Parameters are left uninitialised until `initialise`, so that a block can be built on the meta device."""

    reads: Reader = "fp8"
    """The form in which it reads its input in an FP8 model."""

    def __init__(self, context: BuildContext, name: str, feeds: Reader | None = None) -> None:
        """`feeds` is the form in which its results are read, if not by its own projections."""
        super().__init__()
        precision = context.precision
        if not (in_fp8 := precision.dense_dtype(name) in SCALINGS):
            self.reads = "plain"
        feeds = feeds or ("fp8" if in_fp8 else "plain")
        ops = context.ops or (FourBitOps if precision.four_bit else Fp8Ops if precision.scaling else Ops)
        self.context, self.name, self.ops = context, name, ops(context, name, feeds)

    def quantised(self) -> list[QuantisedMatrix]:
        return [child for child in self.children() if isinstance(child, QuantisedMatrix)]

    def routed_weights(self) -> list[Tensor | QuantisedMatrix]:
        """Those of its own weights that belong to routed experts."""
        return []

    def initialise(self, generator: torch.Generator) -> None:
        for parameter in self.parameters(recurse=False):
            parameter.normal_(0, MATRIX_STD, generator=generator)
        for matrix in self.quantised():
            matrix.initialise(generator)

    def revalue(self) -> None:
        """Updates the weights after the context's gates or routing have changed."""

    def allocate(self, layout: Layout) -> None:
        """Makes the caches for a step's sequences."""

    def fill(self) -> None:
        """Gives the caches their first values."""

    def caches(self) -> dict[str, list[Tensor]]:
        """The tensors that last from one chunk to the next, under the key `state` or `kv`."""
        return {}

    def all_reduce(self, x: Tensor) -> Tensor:
        tp = self.context.rank.parallelism.tp
        return x if tp == 1 else self.ops.all_reduce(x, tp)
