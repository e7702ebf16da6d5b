"""FlashInfer's attention."""

from functools import cache as once
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.backends.flashinfer.library import LIBRARY
from layersim.backends.limits import one_of
from layersim.ops.attention import with_prefixes
from layersim.ops.batch import PAGE_TOKENS, Batch, DecodeBatch

WORKSPACE_BYTES = 256 * 2**20
SPLIT_BYTES = 20 * 2**20
"""A plan that splits the keys reserves up to this much of the workspace for each query head of a group."""
HEAD_SIZES = (one_of("head_dim", 64, 128, 256),)


@once
def _workspace(device: torch.device, size_bytes: int) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)


@LIBRARY.backend("attention", "PrefillWith", limits=HEAD_SIZES, slow_compile=True)
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    from flashinfer import BatchPrefillWithRaggedKVCacheWrapper

    sizes = q.shape[1], k.shape[1], q.shape[2]

    def planned() -> Any:
        wrapper = BatchPrefillWithRaggedKVCacheWrapper(_workspace(q.device, WORKSPACE_BYTES))
        wrapper.plan(batch.cu_seqlens, batch.cu_kv_lengths, *sizes, causal=True, q_data_type=q.dtype)
        return wrapper

    return batch.memo(("flashinfer", sizes), planned).run(q, *with_prefixes(k, v, cache, batch))


def _page_lists(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in one list, that list, and the tokens in each last page, all in int32."""
    table, last = batch.page_table, batch.used_kv_lengths - 1
    counts = last // PAGE_TOKENS + 1
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)), table[used], last % PAGE_TOKENS + 1


@LIBRARY.backend(
    "attention_decode", "BatchPrefillWithPagedKVCacheKernel", limits=HEAD_SIZES, options=("drafts",), slow_compile=True
)
def attention_decode(q: Tensor, cache: Tensor, batch: DecodeBatch) -> Tensor:
    """The decode wrapper runs this same kernel with `use_tensor_cores`, as vLLM sets it, but takes no drafts."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    sizes = q.shape[1], cache.shape[1], q.shape[2]

    def planned() -> Any:
        # The plan lives in the wrapper's own buffer, so batches can share the workspace.
        workspace = _workspace(q.device, max(WORKSPACE_BYTES, sizes[0] // sizes[1] * SPLIT_BYTES))
        # On Hopper the default is the FA3 kernel, which does not split a sequence's keys over the GPU.
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        tables = batch.cu_seqlens, *_page_lists(batch)
        wrapper.plan(*tables, *sizes, PAGE_TOKENS, causal=batch.width > 1, q_data_type=q.dtype)
        return wrapper

    pages = cache.unflatten(0, (-1, PAGE_TOKENS)).chunk(2, dim=-1)
    # Without `out`, it launches another kernel to zero a new one.
    return batch.memo(("flashinfer decode", sizes), planned).run(q, pages, out=q.new_empty(q.shape))
