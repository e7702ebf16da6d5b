from typing import Any

import torch
from torch import Tensor

from layersim.blocks.base import Block, BuildContext
from layersim.blocks.ranks import mixers
from layersim.ops.batch import PAGE_TOKENS, Batch, Layout
from layersim.ops.exchanges.context import SplitBatch
from layersim.ops.fp8.quantize import E4M3
from layersim.ops.rotary import rotary_table, split_gate
from layersim.spec.models.blocks import AttentionSpec, MlaSpec
from layersim.spec.models.rope import frequencies


def empty_rotary(context: BuildContext, layout: Layout, rotary_dim: int) -> Tensor:
    """The table gets one of a few sizes, because compiled code is specialised to its size."""
    return context.empty(max(1 << 17, 1 << (layout.longest - 1).bit_length()), rotary_dim)


def fill_rotary(table: Tensor, spec: AttentionSpec | MlaSpec, longest: int = 0, gain: float = 1.0) -> None:
    inverse, magnitude = frequencies(spec, longest)
    table.copy_(rotary_table(torch.tensor(inverse, device=table.device), len(table), magnitude * gain))


def fill_cache(cache: Tensor, context: BuildContext) -> None:
    """Earlier tokens get random keys and values, because zeros would draw less power."""
    generator = torch.Generator(context.device).manual_seed(context.values.seed)
    page = context.empty(PAGE_TOKENS, *cache.shape[1:]).normal_(generator=generator)
    cache.view(-1, *page.shape).copy_(page.to(cache.dtype))


class SoftmaxAttention(Block):
    def __init__(self, context: BuildContext, name: str, spec: AttentionSpec) -> None:
        super().__init__(context, name)
        self.spec, self.norm, hidden = spec, context.config.norm, context.config.hidden
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.widths = [queries * (1 + spec.output_gate), keys, keys]
        self.qkv_proj = self.ops.matrix(sum(self.widths), hidden)
        normed = (queries, keys) if spec.joint_qk_norm else (spec.head_dim * spec.qk_norm,) * 2
        self.q_norm, self.k_norm = (context.parameter(width) if width else None for width in normed)
        self.o_proj = self.ops.matrix(hidden, queries)
        self.qkv_bias = context.parameter(sum(self.widths)) if spec.bias != "none" else None
        # Each rank holds a share of this bias, which the all-reduce sums.
        self.o_bias = context.parameter(hidden) if spec.bias == "all" else None
        self.sinks = context.parameter(spec.heads) if spec.sinks else None

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.ops.linear(x, self.qkv_proj, self.qkv_bias).split(self.widths, dim=1)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, spec = self.ops, self.spec
        q_gate, k, v = self.project(x)
        if spec.joint_qk_norm:
            q_gate, k = self.jointly_normed(q_gate, k)
        q_gate = q_gate.view(len(x), spec.heads, -1)
        k, v = (t.view(len(x), spec.kv_heads, -1) for t in (k, v))
        if spec.rotary_dim:
            q, k, gate = ops.rotary(q_gate, k, batch.positions, self.table, *self.head_norms(batch))
        else:
            q, gate = split_gate(q_gate, spec.head_dim)
        mixed = self.attend(q, k, v, batch)
        if gate is not None:
            mixed = ops.attention_gate(mixed, gate)
        return ops.linear(mixed.flatten(1), self.o_proj, self.o_bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        ops, options = self.ops, self.window_and_sinks(batch)
        if isinstance(batch, SplitBatch):
            return mixers.attention(ops, q, k, v, self.cache, batch, *options)
        ops.kv_cache(k, v, self.cache, batch)
        if batch.decodes:
            return ops.attention_decode(q, self.cache, batch, *options)
        return ops.attention(q, k, v, self.cache, batch, *options)

    def window_and_sinks(self, batch: Batch) -> tuple[Any, ...]:
        """A prefill that fits in the window runs the plain causal kernel. A CUDA graph serves any context."""
        window = self.spec.window or 0
        if not batch.decodes and max(batch.kv_lengths) <= window:
            window = 0
        if self.sinks is not None:
            return window, self.sinks
        return (window,) if window else ()

    def jointly_normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        squares, ranks = self.all_reduce(self.ops.qk_squares(q, k)), self.context.rank.parallelism.tp
        return self.ops.qk_norm(q, k, squares, self.q_norm, self.k_norm, ranks, self.norm.eps)

    def head_norms(self, batch: Batch) -> tuple[Any, ...]:
        """vLLM launches no kernel to add 1 to these weights. In a decode step that would show, so it is done once."""
        weights, eps = (self.q_norm, self.k_norm) if self.spec.qk_norm else (None, None), self.norm.eps
        if not (batch.decodes and self.norm.zero_centered):
            return *weights, eps, self.norm.zero_centered
        return *batch.memo(self, lambda: [w if w is None or w.is_meta else w + 1 for w in weights]), eps, False

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        for weight in (self.q_norm, self.k_norm):
            if weight is not None:
                weight.fill_(0 if self.norm.zero_centered else 1)

    def allocate(self, layout: Layout) -> None:
        dtype = E4M3 if self.context.precision.kv_dtype == "fp8" else None
        self.cache = self.context.empty(layout.kv_rows, self.spec.kv_heads, 2 * self.spec.head_dim, dtype=dtype)
        self.used_rows, self.longest = layout.used_kv_rows, layout.longest
        self.table = empty_rotary(self.context, layout, self.spec.rotary_dim)

    def fill(self) -> None:
        """The table multiplies both q and k, so it can carry a scale of the scores at no cost."""
        spec = self.spec
        fill_cache(self.cache, self.context)
        fill_rotary(self.table, spec, self.longest, (spec.scale * spec.head_dim**0.5) ** 0.5 if spec.scale else 1.0)

    def caches(self) -> dict[str, list[Tensor]]:
        return {"kv": [self.cache.narrow(0, 0, self.used_rows)]}
