"""PyTorch itself: every op's reference, grouped and FP8 GEMMs, and SDPA's fused kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layersim.backends.attention_limits import FUSED_HEADS, no_mask
from layersim.backends.base import Library, at_most, multiple_of
from layersim.backends.trained_experts import relu2_experts, swiglu_experts
from layersim.ops import OPS, open_attention
from layersim.ops.attention import by_equal_lengths
from layersim.ops.batch import Batch
from layersim.ops.dense import Linear, Swiglu
from layersim.ops.gemm_fp8 import LinearFp8
from layersim.ops.quantize import column_major
from layersim.spec.calls import Shape
from layersim.spec.models.precision import BLOCK, Scaling

LIBRARY = Library("torch", ("torch",), runs_on_cpu=True)
AMPERE_ON = (8, 9, 10, 11, 12)
GROUPED_LIMITS = multiple_of("hidden", 8), multiple_of("width", 8), at_most("held", 1023)


@LIBRARY.backend("attention", "flash_fwd", limits=FUSED_HEADS, generations=AMPERE_ON, name="sdpa_flash", trains=True)
def sdpa_flash(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The flash kernel aligns its mask to the bottom right, as a prefix needs; the public call refuses that.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    return by_equal_lengths(attend, q, k, v, cache, batch)


def _no_prefix(shape: Shape) -> str | None:
    return "its causal mask cannot follow a KV prefix; leave out --chunk" if any(shape.prefixes) else None


def _not_only_single_tokens(shape: Shape) -> str | None:
    return "it needs a sequence of more than one token" if max(shape.lengths) == 1 else None


CUDNN_LIMITS = (*FUSED_HEADS, _no_prefix, _not_only_single_tokens)


def cudnn_attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if k.shape[2] == 1:  # cuDNN refuses a lone key, whose weight is 1
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@LIBRARY.backend("attention", "cudnn", limits=CUDNN_LIMITS, generations=AMPERE_ON, name="sdpa_cudnn", trains=True)
def sdpa_cudnn(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return by_equal_lengths(cudnn_attend, q, k, v, cache, batch)


@LIBRARY.backend("moe", limits=GROUPED_LIMITS, sensitive=True, trains=swiglu_experts)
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


@LIBRARY.backend(
    "open_attention", "flash_fwd", limits=(*FUSED_HEADS, no_mask), generations=AMPERE_ON, name="sdpa_flash"
)
def open_flash(*args: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return open_attention.attend(*args)


@LIBRARY.backend("open_attention", "cudnn", limits=FUSED_HEADS, generations=AMPERE_ON, name="sdpa_cudnn")
def open_cudnn(*args: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return open_attention.attend(*args)


def _whole_runs_of_scales(shape: Shape) -> str | None:
    """Otherwise PyTorch takes the scales, cuBLASLt reads them with another stride, and the result is wrong."""
    return multiple_of("inputs", 4 * BLOCK)(shape) if shape["by_block"] else None


@LIBRARY.backend("linear_fp8", gpu_limits=(_whole_runs_of_scales,))
def scaled_mm(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scaling: Scaling
) -> Tensor:
    if not x.is_cuda:
        return LinearFp8.reference(x, x_scales, weight, scales, bias, scaling)
    if scaling != "block":
        return torch._scaled_mm(x, weight.T, x_scales, scales.T, bias, out_dtype=torch.bfloat16)
    tokens = len(x)
    if tokens % 4:  # cuBLASLt reads scales in runs of 16 bytes
        x = F.pad(x.view(torch.uint8), (0, 0, 0, -tokens % 4)).view(x.dtype)
        x_scales = F.pad(x_scales.T, (0, -tokens % 4)).T
    out = torch._scaled_mm(x, weight.T, column_major(x_scales), scales.T, out_dtype=torch.bfloat16)[:tokens]
    return out if bias is None else out.add_(bias)


def _gemm_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """With a width that is no multiple of 16 bytes, cuBLAS takes Ampere's kernels, at a third of the rate."""
    widths = shape["inputs"], shape["outputs"]
    return "unaligned" if min(shape.tokens, *widths) >= 128 and any(width % 8 for width in widths) else "", ()


LIBRARY.backend("linear", path=_gemm_path, trains=True)(Linear.reference)

LOOPING_REFERENCES = {"gdn": 4096, "moe_fp8": 0, "gdn_l2": 4096, "moe_relu2": 0, "ssd": 2048, "row_gdn": 4096}
LOOPING_REFERENCES |= dict.fromkeys(("kda", "comba", "dplr"), 1024)
_adapted = {backend.op for backend in LIBRARY.backends if backend.name == "torch"}
for _op in OPS.values():
    # Plain PyTorch fuses nothing, so with it the quantiser is an op of its own.
    if _op.name not in _adapted and not _op.fused:
        _trains = relu2_experts if _op.name == "moe_relu2" else True
        LIBRARY.backend(_op.name, most_profiled_tokens=LOOPING_REFERENCES.get(_op.name), trains=_trains)(_op.reference)
# Other fused ops can be compiled. This one needs something to take vLLM's place where that is not installed.
LIBRARY.backend("moe_summed", most_profiled_tokens=0)(OPS["moe_summed"].reference)
