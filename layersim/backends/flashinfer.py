"""FlashInfer."""

from functools import cache as once
from typing import Any

import torch
from torch import Tensor

from layersim.backends import cute_cache
from layersim.backends.base import Library
from layersim.backends.limits import multiple_of, one_of
from layersim.backends.shared import fp32_table, norm_then_rotate
from layersim.ops.attention import with_prefixes
from layersim.ops.batch import Batch
from layersim.ops.occupancy import MULTIPROCESSORS, makespan
from layersim.spec.calls import Shape

LIBRARY = Library("flashinfer", ("flashinfer-python",), "flashinfer")
PIECE_TOKENS = 512
WORKSPACE_BYTES = 256 * 2**20


def _gdn_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """With too few sequences and heads to fill half the GPU, flashinfer cuts the sequences into pieces."""
    heads = shape["value_heads"]
    if len(shape.lengths) * heads >= MULTIPROCESSORS // 2:
        return "fused", ()
    size = -(-shape.tokens // (MULTIPROCESSORS // heads * PIECE_TOKENS)) * PIECE_TOKENS
    pieces = [min(size, length - start) for length in shape.lengths for start in range(0, length, size)]
    return "cut", (makespan(pieces, heads), -(-max(shape.lengths) // size), shape.tokens * len(shape.lengths) * heads)


@LIBRARY.backend(
    "gdn",
    "DeltaRule",
    "delta_rule",
    limits=(one_of("key_dim", 128), one_of("value_dim", 128)),
    generations=(9,),
    path=_gdn_path,
)
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    cute_cache.install(LIBRARY.version)
    # flashinfer takes the linear gate.
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        log_decay.exp(),
        beta,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=batch.cu_seqlens,
    )


@once
def _workspace(device: torch.device) -> Tensor:
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


@LIBRARY.backend("attention", "PrefillWith", limits=(one_of("head_dim", 64, 128, 256),))
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

    sizes = q.shape[1], k.shape[1], q.shape[2]

    def planned() -> Any:
        wrapper = BatchPrefillWithRaggedKVCacheWrapper(_workspace(q.device))
        wrapper.plan(batch.cu_seqlens, batch.cu_kv_lengths, *sizes, causal=True, q_data_type=q.dtype)
        return wrapper

    return batch.memo(("flashinfer", sizes), planned).run(q, *with_prefixes(k, v, cache, batch))


@LIBRARY.backend("norm", "RMSNormKernel", limits=(multiple_of("hidden", 8),))
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    from flashinfer import norm

    if residual is None:
        return (norm.gemma_rmsnorm if zero_centered else norm.rmsnorm)(x, weight, eps), x
    (norm.gemma_fused_add_rmsnorm if zero_centered else norm.fused_add_rmsnorm)(x, residual, weight, eps)
    return x, residual


@LIBRARY.backend("swiglu", "act_and_mul_kernel", limits=(multiple_of("width", 8),))
def swiglu(gate_up: Tensor) -> Tensor:
    from flashinfer.activation import silu_and_mul

    return silu_and_mul(gate_up)


@LIBRARY.backend(
    "rotary", "BatchQKApplyRotary", limits=(one_of("head_dim", 64, 128, 256), multiple_of("rotary_dim", 16))
)
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace

    def rotate(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        apply_rope_with_cos_sin_cache_inplace(
            positions, q.flatten(1), k.flatten(1), q.shape[2], fp32_table(table), True
        )
        return q, k

    return norm_then_rotate(norm, rotate, *args)
