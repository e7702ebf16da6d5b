"""The steps of vLLM's attention layer, over its paged cache."""

import math
from typing import Any

import torch
from torch import Tensor

from layersim.backends.limits import FUSED_HEADS, multiple_of, offsets_fit
from layersim.backends.shared import norm_then_rotate
from layersim.backends.vllm.dense import norm
from layersim.backends.vllm.library import LIBRARY
from layersim.ops.attention import visible_prefixes
from layersim.ops.batch import PAGE_TOKENS, Batch, DecodeBatch
from layersim.ops.fp8.quantize import E4M3
from layersim.ops.norm import norm_scale
from layersim.ops.occupancy import MULTIPROCESSORS
from layersim.spec.calls import Shape
from layersim.spec.engines import LARGEST_GRAPH

SPLIT_MARGIN = 1.1
SATURATING = 64, 96
"""About this many multiprocessors use all of the bandwidth. The fit weighs the two."""

GRAPH_SPLITS = 32
"""The most parts into which the engine lets FA3 split a sequence's keys in a CUDA graph."""


def _gated_and_normed(shape: Shape) -> str | None:
    return None if shape["gated"] and shape["normed"] else "its fused kernel needs q/k norms and an output gate"


def _projection_width(shape: Shape) -> int:
    return 2 * (shape["heads"] + shape["kv_heads"]) * shape["head_dim"]


@LIBRARY.backend(
    "rotary", "_fused_qk_rmsnorm_rope_gate_kernel", limits=(_gated_and_normed, offsets_fit(_projection_width))
)
def fused_rotary(*args: Any) -> tuple[Tensor, ...]:
    from vllm.model_executor.layers.fused_qk_norm_rope import fused_qk_rmsnorm_rope_gate

    q_gate, k, positions, table, q_weight, k_weight, eps, zero_centered = args
    scales = (norm_scale(weight, True) if zero_centered else weight for weight in (q_weight, k_weight))
    sizes = q_gate.shape[1], k.shape[1], k.shape[2], table.shape[1]
    results = fused_qk_rmsnorm_rope_gate(q_gate.flatten(1), k.flatten(1), *scales, table, positions, eps, *sizes)
    return tuple(result.view(len(k), -1, k.shape[2]) for result in results)


@LIBRARY.backend("rotary", "rotary_embedding_kernel", name="vllm_unfused")
def unfused_rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from vllm._custom_ops import rotary_embedding

    def rotate(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        rotary_embedding(positions, q.flatten(1), k.flatten(1), q.shape[2], table, True)
        return q, k

    return norm_then_rotate(norm, rotate, *args)


def pages(cache: Tensor) -> tuple[Tensor, ...]:
    return cache.unflatten(0, (-1, PAGE_TOKENS)).chunk(2, dim=-1)


def unit_scale(batch: Batch) -> Tensor:
    return batch.memo("vllm kv scale", lambda: torch.ones((), dtype=torch.float32, device=batch.device))


def _fp8_heads(shape: Shape) -> str | None:
    return multiple_of("head_dim", 16)(shape) if shape.get("kv_fp8", 0) else None


@LIBRARY.backend("kv_cache", "reshape_and_cache_flash_kernel", options=("kv_fp8",))
def kv_cache(k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> None:
    from vllm._custom_ops import reshape_and_cache_flash

    stored, dtype = (cache.view(torch.uint8), "fp8") if cache.dtype == E4M3 else (cache, "auto")
    one = unit_scale(batch)
    reshape_and_cache_flash(k, v, *pages(stored), batch.new_kv_rows, dtype, one, one)


def _paged_attention(q: Tensor, cache: Tensor, batch: Batch, **settings: Any) -> Tensor:
    from vllm import _custom_ops
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if cache.dtype == E4M3:
        one = unit_scale(batch)
        q = _custom_ops.scaled_fp8_quant(q.flatten(1), one)[0].view(q.shape)
        ones = one.expand(len(batch.pieces), cache.shape[1])
        settings |= {"q_descale": ones, "k_descale": ones, "v_descale": ones}
    return flash_attn_varlen_func(
        q,
        *pages(cache),
        max_seqlen_q=max(batch.lengths),
        cu_seqlens_q=batch.cu_seqlens,
        max_seqlen_k=max(batch.kv_lengths),
        seqused_k=batch.used_kv_lengths,
        block_table=batch.page_table,
        causal=True,
        fa_version=3,
        **settings,
    )


def _window_and_sinks(window: int = 0, sinks: Tensor | None = None) -> dict[str, Any]:
    return {"window_size": [window - 1, 0] if window else None, "s_aux": sinks}


_FA3: dict[str, Any] = {"limits": (*FUSED_HEADS, _fp8_heads), "generations": (9,)}
_OPTIONS = "kv_fp8", "window", "sinks"


@LIBRARY.backend("attention", "FlashAttnFwdSm90", options=_OPTIONS, **_FA3)
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, *options: Any) -> Tensor:
    return _paged_attention(q, cache, batch, **_window_and_sinks(*options))


def _decode_waves(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """FA3 cuts the contexts into slightly fewer pieces than would fill the GPU, and then rounds each count up.

    A last wave of a few pieces takes as long as one of many, until they are enough to use all the bandwidth.
    Windows are measured at few sizes, so one path holds them all.
    """
    heads, keys = len(shape.lengths) * shape["kv_heads"], 1 + sum(visible_prefixes(shape)) / len(shape.lengths)
    splits = min(GRAPH_SPLITS, math.ceil(MULTIPROCESSORS / (SPLIT_MARGIN * heads)))
    whole, last = divmod(heads * splits - 1, MULTIPROCESSORS)
    piece = keys / splits * shape["head_dim"]
    return "wide" * (shape["head_dim"] > 128 and not shape.get("window", 0)), (
        (whole + 1) * piece,
        *((whole * MULTIPROCESSORS + max(last + 1, n)) * piece for n in SATURATING),
    )


@LIBRARY.backend("attention_decode", "FlashAttnFwdSm90", options=(*_OPTIONS, "drafts"), path=_decode_waves, **_FA3)
def attention_decode(q: Tensor, cache: Tensor, batch: DecodeBatch, *options: Any) -> Tensor:
    """The engine captures with its longest context as `max_seqlen_k`, which only FA3's own choice of splits uses."""
    from vllm.vllm_flash_attn import get_scheduler_metadata

    sizes = q.shape[1], cache.shape[1], q.shape[2]
    splits = GRAPH_SPLITS if batch.tokens <= LARGEST_GRAPH else 0
    if options:
        # The engine prepares no schedule for a model whose layers differ in their windows, so each call makes its own.
        return _paged_attention(q, cache, batch, num_splits=splits, **_window_and_sinks(*options))

    def scheduled() -> Tensor:
        return get_scheduler_metadata(
            len(batch.pieces),
            batch.width,
            max(batch.kv_lengths),
            *sizes,
            cache_seqlens=batch.used_kv_lengths,
            qkv_dtype=cache.dtype,
            cu_seqlens_q=batch.cu_seqlens,
            page_size=PAGE_TOKENS,
            causal=True,
            num_splits=splits,
        )

    schedule = batch.memo(("vllm schedule", sizes, cache.dtype), scheduled)
    return _paged_attention(q, cache, batch, scheduler_metadata=schedule, num_splits=splits)
