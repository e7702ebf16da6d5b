"""PyTorch itself: every op's reference, grouped GEMMs for the experts, and SDPA's fused kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layersim.backends.base import Library, at_most, multiple_of
from layersim.ops import OPS
from layersim.ops.attention import by_equal_lengths
from layersim.ops.batch import Batch
from layersim.ops.dense import Swiglu
from layersim.spec.calls import Shape

LIBRARY = Library("torch", ("torch",), runs_on_cpu=True)
FUSED_HEADS = at_most("head_dim", 256), multiple_of("head_dim", 8)
AMPERE_ON = (8, 9, 10, 11, 12)


@LIBRARY.backend("attention", "flash_fwd", limits=FUSED_HEADS, generations=AMPERE_ON, name="sdpa_flash")
def sdpa_flash(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The flash kernel aligns its mask to the bottom right, as a prefix needs; the public call refuses that.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    return by_equal_lengths(attend, q, k, v, cache, batch)


def _no_prefix(shape: Shape) -> str | None:
    return "its causal mask cannot follow a KV prefix; leave out --chunk" if any(shape.prefixes) else None


def _not_only_single_tokens(shape: Shape) -> str | None:
    return "it needs a sequence of more than one token" if max(shape.lengths) == 1 else None


@LIBRARY.backend(
    "attention",
    "cudnn",
    limits=(*FUSED_HEADS, _no_prefix, _not_only_single_tokens),
    generations=AMPERE_ON,
    name="sdpa_cudnn",
)
def sdpa_cudnn(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape[2] == 1:  # cuDNN refuses a lone key, whose weight is 1
            return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return by_equal_lengths(attend, q, k, v, cache, batch)


@LIBRARY.backend(
    "moe", limits=(multiple_of("hidden", 8), multiple_of("width", 8), at_most("held", 1023)), sensitive=True
)
def grouped_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
) -> Tensor:
    held, top_k = len(down), ids.shape[1]
    local = (ids.flatten() - first) % experts
    by_expert, order = local.sort()
    # `bincount` would wait for the GPU.
    ends = torch.searchsorted(by_expert, torch.arange(held, device=x.device), right=True, out_int32=True)
    hidden = Swiglu.reference(torch._grouped_mm(x[order // top_k], gate_up.mT, ends))
    outputs = torch._grouped_mm(hidden * weights.flatten()[order, None].to(x.dtype), down.mT, ends)
    if held < experts:  # rows past the last group are uninitialised
        outputs = outputs.masked_fill((by_expert >= held)[:, None], 0)
    return outputs[order.argsort()].unflatten(0, (-1, top_k))


for _op in OPS.values():
    if _op.name != "moe":
        LIBRARY.backend(_op.name)(_op.reference)
