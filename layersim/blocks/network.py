"""The base class of whole models, which is all that measuring and planning use."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, BuildContext
from layersim.ops.batch import Batch, Layout
from layersim.ops.exchanges.base import Peers
from layersim.ops.exchanges.context import SplitBatch
from layersim.spec.request.values import Values
from layersim.spec.request.workload import schedule

Pass = tuple[Tensor, Batch]
"""The token ids and the batch of one forward pass."""


class Network(nn.Module):
    prefix = 0
    """The tokens of each sequence that count as already cached."""

    def __init__(self, context: BuildContext, words: range) -> None:
        super().__init__()
        self.context, self.words = context, words

    def parts(self) -> Iterator[Block]:
        return (module for module in self.modules() if isinstance(module, Block))

    def initialise(self) -> Self:
        generator = torch.Generator(self.context.device).manual_seed(self.context.values.seed)
        for part in self.parts():
            part.initialise(generator)
        return self

    def revalue(self, values: Values) -> None:
        """Changes the gates and the routing, and keeps all other weights."""
        if values != self.context.values:
            self.context.values = values
            for part in self.parts():
                part.revalue()

    def layout(self, seqlens: tuple[int, ...]) -> Layout:
        return Layout(seqlens)

    def batches(self, seqlens: tuple[int, ...], chunk: int | None, layout: Layout) -> list[Batch]:
        rank = self.context.rank
        if (cp := rank.parallelism.cp) > 1:
            return [SplitBatch(seqlens, Peers(cp, rank.cp_index, rank.parallelism.tp), layout, self.context.device)]
        return [Batch(pieces, layout, self.context.device) for pieces in schedule(seqlens, chunk, self.prefix)]

    def prepare(self, seqlens: tuple[int, ...], chunk: int | None = None) -> list[Pass]:
        """Makes the caches and returns a step's passes, in order."""
        context, layout = self.context, self.layout(seqlens).shared_by(self.context.rank.parallelism.cp)
        batches = self.batches(seqlens, chunk, layout)
        ids = context.empty(sum(batch.tokens for batch in batches), dtype=torch.int64)
        for part in self.parts():
            part.allocate(layout)
        if not ids.is_meta:
            for part in self.parts():
                part.fill()
            generator = torch.Generator(context.device).manual_seed(context.values.seed)
            ids.random_(self.words.start, self.words.stop, generator=generator)
        return list(zip(ids.split([batch.tokens for batch in batches]), batches, strict=True))
