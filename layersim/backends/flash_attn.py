"""FlashAttention 4, 3 or 2: the newest that is installed."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.limits import FUSED_HEADS, no_mask, one_of
from layersim.ops.attention import with_prefixes
from layersim.ops.batch import PAGE_TOKENS, Batch, DecodeBatch

MODULES = {
    "flash-attn-4": "flash_attn.cute",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn": "flash_attn",
}
LIBRARY = Library("flash_attn", tuple(MODULES), "flash-attn")
KERNELS = "FlashAttentionForward", "FlashAttnFwd", "flash_fwd"


def _installed_module() -> ModuleType:
    assert LIBRARY.installed
    name = MODULES[LIBRARY.installed[0]]
    # Later builds of version 3 keep their interface inside a package.
    return import_module(f"flash_attn_3.{name}" if name == "flash_attn_interface" and not find_spec(name) else name)


@LIBRARY.backend("attention", *KERNELS, limits=FUSED_HEADS, trains=True)
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    # By keyword: version 4 has another argument in fourth place.
    out = _installed_module().flash_attn_varlen_func(
        q,
        *with_prefixes(k, v, cache, batch),
        cu_seqlens_q=batch.cu_seqlens,
        cu_seqlens_k=batch.cu_kv_lengths,
        max_seqlen_q=max(batch.lengths),
        max_seqlen_k=max(batch.kv_lengths),
        causal=True,
    )
    return out[0] if isinstance(out, tuple) else out


@LIBRARY.backend(
    "attention_decode",
    "FlashAttentionForward",
    limits=(one_of("head_dim", 64, 128),),
    options=("drafts",),
    generations=(9,),
)
def attention_decode(q: Tensor, cache: Tensor, batch: DecodeBatch) -> Tensor:
    """Version 4 only. Its loader of small pages needs tiles of 128 keys, and the tiles of wider heads have fewer."""
    from flash_attn.cute import flash_attn_varlen_func

    return flash_attn_varlen_func(
        q,
        *cache.unflatten(0, (-1, PAGE_TOKENS)).chunk(2, dim=-1),
        cu_seqlens_q=batch.cu_seqlens,
        max_seqlen_q=batch.width,
        max_seqlen_k=max(batch.kv_lengths),
        seqused_k=batch.used_kv_lengths,
        page_table=batch.page_table,
        causal=True,
    )[0]


# Version 4 gives wrong gradients for heads of 72, which vision encoders have, so it does not train.
@LIBRARY.backend("open_attention", *KERNELS, limits=(*FUSED_HEADS, no_mask), check_first=True)
def open_attention(q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool) -> Tensor:
    out = _installed_module().flash_attn_func(q, k, v, causal=causal)
    return (out[0] if isinstance(out, tuple) else out).flatten(2).flatten(0, 1)
