"""vLLM's Triton attention, which it runs in place of FA3 for a model whose image tokens see each other, as Gemma 3."""

from typing import Any

import torch
from torch import Tensor

from layersim.backends.vllm.attention import pages
from layersim.backends.vllm.library import LIBRARY
from layersim.ops.batch import Batch, DecodeBatch
from layersim.spec.calls import Shape
from layersim.spec.engines import graph_tokens

LEAST_PROGRAMS, SEGMENTS = 128, 16
"""A decode step with no more sequences times KV heads than the first splits each context into this many segments."""
TRAITS: dict[str, Any] = {"name": "vllm_triton", "options": ("window",), "imitates": True}


def _most_split(kv_heads: int) -> int:
    """The most sequences whose contexts are split, which is the size of a CUDA graph."""
    return graph_tokens(max(1, LEAST_PROGRAMS // kv_heads))


def _unified(q: Tensor, cache: Tensor, batch: Batch, window: int, **segments: Any) -> Tensor:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    out = q.new_empty(q.shape)
    unified_attention(
        q,
        *pages(cache),
        out,
        cu_seqlens_q=batch.cu_seqlens,
        max_seqlen_q=max(batch.lengths),
        seqused_k=batch.used_kv_lengths,
        max_seqlen_k=max(batch.kv_lengths),
        softmax_scale=q.shape[2] ** -0.5,
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
        block_table=batch.page_table,
        softcap=0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        **segments,
    )
    return out


@LIBRARY.backend("attention", "kernel_unified_attention", **TRAITS)
def attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, window: int = 0, sinks: None = None
) -> Tensor:
    return _unified(q, cache, batch, window)


def _decode_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """The time follows the keys that one program reads: those of its segment, but no more than the window holds."""
    split = shape.tokens <= _most_split(shape["kv_heads"])
    keys = (1 + max(shape.prefixes)) / (SEGMENTS if split else 1)
    return "segments" * split, (min(keys, shape.get("window", 0) or keys),)


@LIBRARY.backend("attention_decode", "kernel_unified_attention", path=_decode_path, **TRAITS)
def attention_decode(q: Tensor, cache: Tensor, batch: DecodeBatch, window: int = 0, sinks: None = None) -> Tensor:
    most = _most_split(cache.shape[1])
    size, padded = (most, q.shape[1], SEGMENTS), 1 << (q.shape[2] - 1).bit_length()
    return _unified(
        *(q, cache, batch, window),
        seq_threshold_3D=most,
        num_par_softmax_segments=SEGMENTS,
        softmax_segm_output=q.new_empty(*size, padded, dtype=torch.float32),
        softmax_segm_max=q.new_empty(size, dtype=torch.float32),
        softmax_segm_expsum=q.new_empty(size, dtype=torch.float32),
    )
