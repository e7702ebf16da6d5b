"""The embedding and the LM head. Each holds this rank's share of the vocabulary."""

import torch
from torch import Tensor, nn

from layersim.blocks.base import Block, BuildContext
from layersim.ops.batch import Batch


class Embedding(Block):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context, "embedding")
        config = context.config
        self.first = context.rank.tp_index * config.vocab
        self.weight = context.parameter(config.vocab, config.hidden)

    def initialise(self, generator: torch.Generator) -> None:
        self.weight.normal_(generator=generator)

    def forward(self, ids: Tensor) -> Tensor:
        return self.ops.embedding(ids, self.weight, self.first)


class Head(Block):
    def __init__(self, context: BuildContext, tied: nn.Parameter | None) -> None:
        super().__init__(context, "head")
        config = context.config
        self.weight = self.ops.matrix(config.vocab, config.hidden) if tied is None else tied

    def initialise(self, generator: torch.Generator) -> None:
        if not self.context.config.tie_embeddings:
            super().initialise(generator)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        logits = self.ops.linear(self.ops.last_tokens(x, batch), self.weight)
        tp = self.context.rank.parallelism.tp
        return logits if tp == 1 else self.ops.all_gather(logits, tp)
