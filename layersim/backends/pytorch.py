"""PyTorch itself: every op's reference, grouped and FP8 GEMMs, and SDPA's fused kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layersim.backends.base import Library
from layersim.backends.gathered_attention import CUDNN, gathered_attention
from layersim.backends.limits import FUSED_HEADS, at_most, multiple_of, no_mask, scaled_by
from layersim.backends.trained_concat import trained_concat
from layersim.backends.trained_experts import trained_experts
from layersim.ops import OPS, Op
from layersim.ops.activation import Relu2, clamped_swiglu
from layersim.ops.attention import attend, by_equal_lengths
from layersim.ops.batch import Batch
from layersim.ops.dense import Swiglu
from layersim.ops.four_bit.weights import from_int4, from_mxfp4, from_nvfp4
from layersim.ops.fp8.gemm import LinearFp8
from layersim.ops.fp8.quantize import column_major
from layersim.ops.fp8.training import Cast, Steps, widened_product
from layersim.ops.moe import Route
from layersim.ops.norm import AdaptiveNorm
from layersim.spec.calls import Shape
from layersim.spec.models.precision import BLOCK, GEMM_MULTIPLE, Scaling

LIBRARY = Library("torch", ("torch",), runs_on_cpu=True)
AMPERE_ON = (8, 9, 10, 11, 12)
GROUPED_LIMITS = multiple_of("hidden", 8), multiple_of("width", 8), at_most("held", 1023)
DEQUANTISED_AT_ONCE = 2**26
"""How many bytes of 4-bit experts are widened to fp32 together."""
SDPA: dict[str, Any] = {"generations": AMPERE_ON, "options": ("gathered",), "trains": True}


@LIBRARY.backend("attention", "flash_fwd", limits=FUSED_HEADS, name="sdpa_flash", **SDPA)
def sdpa_flash(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The flash kernel aligns its mask to the bottom right, as a prefix needs; the public call refuses that.
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    return by_equal_lengths(flash, q, k, v, cache, batch)


def _no_prefix(shape: Shape) -> str | None:
    cached = any(shape.prefixes) and not shape.get("gathered", 0)
    return "its causal mask cannot follow a KV prefix; leave out --chunk and --prefix" if cached else None


def _not_only_single_tokens(shape: Shape) -> str | None:
    return "it needs a sequence of more than one token" if max(shape.lengths) == 1 else None


CUDNN_LIMITS = (*FUSED_HEADS, _no_prefix, _not_only_single_tokens)


def cudnn_attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if k.shape[2] == 1:  # cuDNN refuses a lone key, whose weight is 1
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@LIBRARY.backend("attention", "cudnn", limits=CUDNN_LIMITS, name="sdpa_cudnn", **SDPA)
def sdpa_cudnn(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    if len(k) > len(q):
        return gathered_attention(CUDNN, q, k, v, batch)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return by_equal_lengths(cudnn_attend, q, k, v, cache, batch)


def _experts_caveat(shape: Shape) -> str:
    return (
        "torch's experts keep a row for every choice, even of another rank's expert, so with --ep or "
        "allgather_reducescatter they take far more time and memory than a kernel that keeps only its own rows"
    ) * (shape["held"] < shape["experts"])


@LIBRARY.backend(
    "moe",
    limits=GROUPED_LIMITS,
    sensitive=True,
    caveat=_experts_caveat,
    trains=partial(trained_experts, Swiglu.reference),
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


def _dequantised(dequantise: Callable[..., Tensor], x: Tensor, values: Tensor, *rest: Tensor | None) -> Tensor:
    """One matrix of all the experts, in x's dtype."""
    held, outputs, pairs = values.shape
    weight, step = x.new_empty(held, outputs, 2 * pairs), max(1, DEQUANTISED_AT_ONCE // (outputs * pairs))
    for some in (slice(start, start + step) for start in range(0, held, step)):
        weight[some] = dequantise(values[some], *(part if part is None else part[some] for part in rest))
    return weight


def _four_bit_experts(dequantise: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    gate_up, down = _dequantised(dequantise, x, *args[:3]), _dequantised(dequantise, x, *args[3:6])
    return grouped_experts(x, gate_up, down, *args[6:]).sum(dim=1, keepdim=True)


@LIBRARY.backend("moe_int4", limits=GROUPED_LIMITS, sensitive=True)
def experts_int4(*args: Any) -> Tensor:
    return _four_bit_experts(from_int4, *args)


@LIBRARY.backend("moe_nvfp4", limits=GROUPED_LIMITS, sensitive=True)
def experts_nvfp4(*args: Any) -> Tensor:
    return _four_bit_experts(from_nvfp4, *args)


@LIBRARY.backend("moe_mxfp4", limits=GROUPED_LIMITS, sensitive=True)
def experts_mxfp4(x: Tensor, *args: Any) -> Tensor:
    gate_up, down = _dequantised(from_mxfp4, x, *args[:2]), _dequantised(from_mxfp4, x, *args[2:4])
    biases, (logits, top_k, renormalize, first) = (bias.to(x.dtype) for bias in args[4:6]), args[6:]
    routing = *Route.reference(logits, top_k, renormalize), first, logits.shape[1]
    return trained_experts(clamped_swiglu, x, gate_up, down, *routing, *biases).sum(dim=1, keepdim=True)


@LIBRARY.backend(
    "open_attention", "flash_fwd", limits=(*FUSED_HEADS, no_mask), generations=AMPERE_ON, name="sdpa_flash", trains=True
)
def open_flash(*args: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(*args)


@LIBRARY.backend("open_attention", "cudnn", limits=FUSED_HEADS, generations=AMPERE_ON, name="sdpa_cudnn", trains=True)
def open_cudnn(*args: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attend(*args)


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


def scaled_product(left: Cast, right: Cast, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
    (a, a_scales), (b, b_scales) = left, right
    if not a.is_cuda:
        return widened_product(left, right, dtype, bias, fast)
    if missing := -a.shape[1] % GEMM_MULTIPLE:  # the weight's gradient sums over the tokens
        a, b = (F.pad(each.view(torch.uint8), (0, missing)).view(each.dtype) for each in (a, b))
    scales = a_scales.view(-1, 1), b_scales.view(1, -1)
    return torch._scaled_mm(a, b.T, *scales, bias, out_dtype=dtype, use_fast_accum=fast)


FP8_TRAINING: dict[str, Any] = {
    "limits": (scaled_by("row", "tensor"),),
    "gpu_limits": (multiple_of("inputs", GEMM_MULTIPLE), multiple_of("outputs", GEMM_MULTIPLE)),
    "options": ("bias",),
    "trains": True,
}


@LIBRARY.backend("linear_fp8_dynamic", **FP8_TRAINING)
def eager_casts(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling) -> Tensor:
    return Steps(scaled_product).linear(x, weight, bias, scaling)


def _gemm_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """With a width that is no multiple of 16 bytes, cuBLAS takes Ampere's kernels, at a third of the rate."""
    if shape.get("bias", 0):  # these calls are all estimated from one set of samples
        return "", ()
    widths = shape["inputs"], shape["outputs"]
    return "unaligned" if min(shape.tokens, *widths) >= 128 and any(width % 8 for width in widths) else "", ()


def trained_adaptive_norm(*args: Any) -> tuple[Tensor, Tensor]:
    """On a CPU, LayerNorm sums the gradients of bf16 parameters in bf16, which is 5% off over a thousand rows."""
    x, residual, _, weight, _, beta, _, centered = args
    if not (x.is_cpu and centered) or (weight is None and beta is None):
        return AdaptiveNorm.reference(*args)
    wide: list[Any] = [arg.float() if isinstance(arg, Tensor) else arg for arg in args]
    normed, total = AdaptiveNorm.reference(*wide)
    return normed.to(x.dtype), x if residual is None else total.to(x.dtype)


def _add_reference(op: Op, **traits: Any) -> None:
    traits = {"options": tuple(op.options), "most_profiled_tokens": op.most_profiled_tokens, "trains": True} | traits
    LIBRARY.backend(op.name, **traits)(op.reference)


_add_reference(OPS["linear"], path=_gemm_path)
_add_reference(OPS["adaptive_norm"], trains=trained_adaptive_norm)
_add_reference(OPS["concat"], trains=trained_concat)
_add_reference(OPS["moe_relu2"], trains=partial(trained_experts, Relu2.reference))
_add_reference(OPS["moe_clamped"], trains=partial(trained_experts, clamped_swiglu))
_add_reference(OPS["linear_int4"], trains=False)
_add_reference(OPS["linear_nvfp4"], trains=False)
# Other fused ops can be compiled. This one needs a backend to take vLLM's place where that is not installed.
_add_reference(OPS["moe_summed"], trains=False)
_adapted = {backend.op for backend in LIBRARY.backends if backend.name == "torch"}
for _op in OPS.values():
    # Plain PyTorch fuses nothing, so with it the quantiser is an op of its own.
    if _op.name not in _adapted and not _op.fused:
        _add_reference(_op)
