"""One rank of a model, or of a few of its layers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from layersim.blocks.attention import SoftmaxAttention
from layersim.blocks.base import Block, Site
from layersim.blocks.ffn import MixtureOfExperts, Mlp
from layersim.blocks.gdn import GatedDeltaNet
from layersim.blocks.norm import AddNorm
from layersim.blocks.vocabulary import Embedding, Head
from layersim.ops.batch import Batch, Layout
from layersim.spec.values import Values
from layersim.spec.workload import schedule

BLOCKS: dict[str, Callable[[Site, str, Any], Block]] = {
    "gdn": GatedDeltaNet,
    "attention": SoftmaxAttention,
    "mlp": Mlp,
    "moe": MixtureOfExperts,
}

Pass = tuple[Tensor, Batch]
"""The token ids and the batch of one forward pass."""


class Model(nn.Module):
    """Each block owns the all-reduce and the norm that follow it, so a block's time scales with its count."""

    def __init__(self, site: Site, block_names: tuple[str, ...]) -> None:
        super().__init__()
        self.site, config = site, site.rank.config
        self.embedding = Embedding(site)
        self.blocks = nn.ModuleList(
            BLOCKS[config.blocks[name].type](site, name, config.blocks[name]) for name in block_names
        )
        self.norms = nn.ModuleList(AddNorm(site, name) for name in (self.embedding.name, *block_names))
        self.head = Head(site, self.embedding.weight if config.tie_embeddings else None)

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        """The logits of each sequence's last token."""
        first_norm, *norms = self.norms
        x, residual = first_norm(self.embedding(ids), None)
        for block, norm in zip(self.blocks, norms, strict=True):
            x, residual = norm(block(x, batch), residual)
        return self.head(x, batch)

    def parts(self) -> Iterator[Block]:
        return (module for module in self.modules() if isinstance(module, Block))

    def initialise(self) -> "Model":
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

    def prepare(self, seqlens: tuple[int, ...], chunk: int | None = None) -> list[Pass]:
        """Makes the caches and returns a step's passes, in order."""
        site, layout = self.site, Layout(seqlens)
        ids = site.empty(sum(seqlens), dtype=torch.int64)
        for part in self.parts():
            part.allocate(layout)
        if not ids.is_meta:
            for part in self.parts():
                part.fill()
            # Only this rank's words: without the all-reduce, the others would embed to zeros.
            words = self.embedding.first, self.embedding.first + site.rank.config.vocab
            ids.random_(*words, generator=torch.Generator(site.device).manual_seed(site.values.seed))
        batches = [Batch(pieces, layout, site.device) for pieces in schedule(seqlens, chunk)]
        return list(zip(ids.split([batch.tokens for batch in batches]), batches, strict=True))
