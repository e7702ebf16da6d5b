"""The two ends of a model, each holding this rank's share of the words."""

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, Site
from layersim.ops.batch import Batch


class Embedding(Block):
    def __init__(self, site: Site) -> None:
        super().__init__(site, "embedding")
        config = site.config
        self.first = site.rank.index * config.vocab
        self.weight = site.parameter(config.vocab, config.hidden)

    def initialise(self, generator: torch.Generator) -> None:
        self.weight.normal_(generator=generator)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ops.embedding(ids, self.weight, self.first)


class Head(Block):
    def __init__(self, site: Site, tied: nn.Parameter | None) -> None:
        super().__init__(site, "head")
        config = site.config
        self.weight = site.parameter(config.vocab, config.hidden) if tied is None else tied

    def initialise(self, generator: torch.Generator) -> None:
        if not self.site.config.tie_embeddings:
            super().initialise(generator)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self.ops.linear(self.ops.last_tokens(x, batch), self.weight)
        return logits if self.site.rank.tp == 1 else self.ops.all_gather(logits, self.site.rank.tp)
