from collections.abc import Sequence

import torch
from torch import Tensor

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.context import Reader


class AddNorm(Block):
    """Adds a block's output to the residual stream and norms the sum for whatever comes next."""

    takes_share = gives_share = False
    """With sequence parallelism, whether the block before it and the one after it have only the rank's tokens."""

    def __init__(self, context: BuildContext, name: str, feeds: Reader = "plain") -> None:
        super().__init__(context, name, feeds)
        self.spec = context.config.norm
        self.weight = context.parameter(context.config.hidden)

    def initialise(self, generator: torch.Generator) -> None:
        self.weight.fill_(0 if self.spec.zero_centered else 1)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self.context.rank.parallelism.sequence_parallel:
            return self.normed(self.all_reduce(x), residual)
        shares = self.context.token_shares
        if not self.takes_share:
            shares.tokens = len(x)
            x = self.ops.scatter_rows(x, shares)
        if residual is not None and len(residual) > len(x):  # the MTP layer starts with all tokens
            residual = residual.narrow(0, 0, len(x))
        x, residual = self.normed(x, residual)
        return x if self.gives_share else self.ops.gather_rows(x, shares), residual

    def normed(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, residual, self.weight, self.spec.eps, self.spec.zero_centered)


class SandwichNorm(AddNorm):
    """Norms the block's output too, before the sum."""

    def __init__(self, context: BuildContext, name: str, feeds: Reader = "plain") -> None:
        super().__init__(context, name, feeds)
        self.output_weight = context.parameter(context.config.hidden)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        self.output_weight.copy_(self.weight)

    def normed(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        weights = self.output_weight, self.weight
        return self.ops.sandwich_norm(x, residual, *weights, self.spec.eps, self.spec.zero_centered)


class ScaledNorm(AddNorm):
    """Scales the embeddings as they start the residual stream."""

    def normed(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scale = self.context.config.embedding_scale
        return self.ops.scaled_norm(x, scale, self.weight, self.spec.eps, self.spec.zero_centered)


def norms_around(context: BuildContext, blocks: Sequence[Block], last_reader: Reader) -> list[AddNorm]:
    """The norm after each block. Under sequence parallelism, MoE blocks keep to the rank's share of the tokens."""
    readers: list[Reader] = [*(block.reads for block in blocks[1:]), last_reader]
    if not context.rank.parallelism.sequence_parallel:
        return [norm_after(context, block.name, reader) for block, reader in zip(blocks, readers, strict=True)]
    # As in vLLM, a block quantises its input after the all-gather.
    norms = [norm_after(context, block.name, "plain") for block in blocks]
    routes = [bool(block.routed_weights()) for block in blocks]
    for norm, before, after in zip(norms, routes, [*routes[1:], False], strict=True):
        norm.takes_share, norm.gives_share = before, after
    return norms


def norm_after(context: BuildContext, name: str, feeds: Reader) -> AddNorm:
    """The norm that follows the embedding or the block of this name."""
    if name == "embedding":
        return (AddNorm if context.config.embedding_scale == 1 else ScaledNorm)(context, name, feeds)
    return (SandwichNorm if context.config.norm.sandwich else AddNorm)(context, name, feeds)
