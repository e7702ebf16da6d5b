"""Multi-head latent attention (MLA), in the two forms that vLLM runs."""

import torch
from torch import Tensor

from layersim.blocks.attention import empty_rotary, fill_cache, fill_rotary
from layersim.blocks.base import Block, BuildContext
from layersim.ops.batch import Batch, Layout
from layersim.ops.exchanges.context import SplitBatch
from layersim.ops.latent import FEW_TOKENS, FEW_TOKENS_WEIGHT
from layersim.ops.mla import ABSORBED_TOKENS
from layersim.spec.models.blocks import MlaSpec
from layersim.spec.models.fp8_sizes import padded_width

LATENT_EPS = 1e-6
"""The models' own code gives the latents' norms this eps, whatever the other norms have."""


class LatentAttention(Block):
    def __init__(self, context: BuildContext, name: str, spec: MlaSpec) -> None:
        super().__init__(context, name)
        self.spec, hidden, head_dim = spec, context.config.hidden, spec.key_dim + spec.rope_dim
        self.scale, self.widths = spec.scale or head_dim**-0.5, [spec.q_rank, spec.kv_rank, spec.rope_dim]
        # Every rank holds all of this matrix. Quantised, its last block of rows is filled up.
        self.down_proj = self.ops.matrix(padded_width(sum(self.widths), context.precision), hidden)
        self.q_norm = context.parameter(spec.q_rank) if spec.q_rank else None
        self.kv_norm = context.parameter(spec.kv_rank)
        self.q_proj = self.ops.matrix(spec.heads * head_dim, spec.q_rank or hidden)
        # The absorbed form needs this matrix unquantised.
        self.kv_proj = context.parameter(spec.heads * (spec.key_dim + spec.value_dim), spec.kv_rank)
        self.o_proj = self.ops.matrix(hidden, spec.heads * spec.value_dim)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        q_latent, latent, k_rope = self.down(x, batch).narrow(1, 0, sum(self.widths)).split(self.widths, dim=1)
        q_input = ops.latent_norm(q_latent, self.q_norm, LATENT_EPS) if spec.q_rank else x
        q = ops.linear(q_input, self.q_proj).view(len(x), spec.heads, -1)
        latent = ops.latent_norm(latent, self.kv_norm, LATENT_EPS)
        if spec.rotates:
            q, k_rope = ops.latent_rotary(q, k_rope, batch.positions, self.table)
        cache = self.cache
        if cached := len(cache) > 0:
            ops.latent_cache(latent, k_rope, cache, batch.stored if isinstance(batch, SplitBatch) else batch)
        if isinstance(batch, SplitBatch):
            cache = ops.gather_keys(latent, k_rope, cache, batch)
        absorbs = cached and max(batch.lengths) <= ABSORBED_TOKENS
        mixed = self.absorbed(q, cache, batch) if absorbs else self.expanded(q, latent, k_rope, cache, batch)
        return ops.linear(mixed.flatten(1), self.o_proj)

    def down(self, x: Tensor, batch: Batch) -> Tensor:
        weight = self.down_proj
        few = batch.decodes and len(x) <= FEW_TOKENS and self.context.precision.dense_dtype(self.name) == "bf16"
        return (
            self.ops.latent_down(x, weight) if few and weight.shape == FEW_TOKENS_WEIGHT else self.ops.linear(x, weight)
        )

    def expanded(self, q: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Projects each head's keys and values from the latents, and those of the prefixes once more."""
        past_kv = past_k_rope = None
        if any(batch.prefixes):
            past, past_k_rope = self.ops.latent_gather(cache, batch).split(self.widths[1:], dim=1)
            past_kv = self.keys_and_values(past)
        return self.ops.mla(q, self.keys_and_values(latent), k_rope, past_kv, past_k_rope, batch, self.scale)

    def keys_and_values(self, latent: Tensor) -> Tensor:
        return self.ops.linear(latent, self.kv_proj).view(len(latent), self.spec.heads, -1)

    def absorbed(self, q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Takes the queries into the latent space, attends to the cache as it is, and projects the results."""
        ops, spec = self.ops, self.spec
        to_keys, to_values = self.kv_proj.view(spec.heads, -1, spec.kv_rank).split(
            [spec.key_dim, spec.value_dim], dim=1
        )
        q, q_rope = q.split([spec.key_dim, spec.rope_dim], dim=2)
        attend = ops.mla_decode if batch.decodes else ops.mla_absorbed
        mixed = attend(ops.head_linear(q, to_keys, True), q_rope, cache, batch, self.scale)
        return ops.head_linear(mixed, to_values.mT, False)

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        for weight in (self.q_norm, self.kv_norm):
            if weight is not None:
                weight.fill_(1)

    def allocate(self, layout: Layout) -> None:
        self.cache = self.context.empty(layout.kv_rows, sum(self.widths[1:]))
        self.used_rows, self.longest = layout.used_kv_rows, layout.longest
        self.table = empty_rotary(self.context, layout, self.spec.rotary_dim)

    def fill(self) -> None:
        fill_cache(self.cache, self.context)
        fill_rotary(self.table, self.spec, self.longest)

    def caches(self) -> dict[str, list[Tensor]]:
        return {"kv": [self.cache.narrow(0, 0, self.used_rows)]}
