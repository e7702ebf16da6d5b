"""What measuring and planning need of a whole model."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, Site
from layersim.ops.batch import Batch, Layout
from layersim.spec.values import Values
from layersim.spec.workload import schedule

Pass = tuple[Tensor, Batch]
"""The token ids and the batch of one forward pass."""


class Network(nn.Module):
    def __init__(self, site: Site, words: range) -> None:
        super().__init__()
        self.site, self.words = site, words

    def parts(self) -> Iterator[Block]:
        return (module for module in self.modules() if isinstance(module, Block))

    def initialise(self) -> Self:
        generator = torch.Generator(self.site.device).manual_seed(self.site.values.seed)
        for part in self.parts():
            part.initialise(generator)
        return self

    def revalue(self, values: Values) -> None:
        """Changes the gates and the routing, and keeps all other weights."""
        if values != self.site.values:
            self.site.values = values
            for part in self.parts():
                part.revalue()

    def layout(self, seqlens: tuple[int, ...]) -> Layout:
        return Layout(seqlens)

    def prepare(self, seqlens: tuple[int, ...], chunk: int | None = None) -> list[Pass]:
        """Makes the caches and returns a step's passes, in order."""
        site, layout = self.site, self.layout(seqlens)
        ids = site.empty(sum(seqlens), dtype=torch.int64)
        for part in self.parts():
            part.allocate(layout)
        if not ids.is_meta:
            for part in self.parts():
                part.fill()
            generator = torch.Generator(site.device).manual_seed(site.values.seed)
            ids.random_(self.words.start, self.words.stop, generator=generator)
        batches = [Batch(pieces, layout, site.device) for pieces in schedule(seqlens, chunk)]
        return list(zip(ids.split([batch.tokens for batch in batches]), batches, strict=True))
