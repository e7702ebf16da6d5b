"""Plain PyTorch that casts and copies as transformers' Qwen3.5 does. The library itself is not needed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layersim.backends.base import Library
from layersim.backends.pytorch import CUDNN_LIMITS, GROUPED_LIMITS, cudnn_attend
from layersim.ops.activation import Relu2
from layersim.ops.attention import ANY_KERNEL, by_equal_lengths
from layersim.ops.batch import Batch
from layersim.ops.conv import RowConv
from layersim.ops.dense import Swiglu
from layersim.ops.norm import norm_scale, rms_normed

LIBRARY = Library("transformers", ("torch",), runs_on_cpu=True)


def _normed(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    if zero_centered:
        return (rms_normed(x, eps) * norm_scale(weight, True)).to(x.dtype)
    # Llama's and Qwen3's norms, and Qwen3.5's gated norm, round before they apply the weight.
    return weight * rms_normed(x, eps).to(x.dtype)


@LIBRARY.backend("norm", trains=True, imitates=True)
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    total = x if residual is None else residual + x
    return _normed(total, weight, eps, zero_centered), total


@LIBRARY.backend("gated_norm", trains=True, imitates=True)
def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_normed(x, weight, eps, False) * F.silu(z.float())).to(x.dtype).flatten(1)


@LIBRARY.backend("row_conv", trains=True, imitates=True)
def conv(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
    if batch.is_ragged:  # transformers would convolve across the boundary between two sequences
        return RowConv.reference(x, weight, bias, batch)
    mixed = F.conv1d(batch.in_rows(x).mT, weight.unsqueeze(1), bias, padding=weight.shape[1] - 1, groups=len(weight))
    return F.silu(mixed[:, :, : batch.lengths[0]]).mT


@LIBRARY.backend("rotary", trains=True, imitates=True)
def rotary(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    q_gate, k, positions, table, q_weight, k_weight, eps, zero_centered = args
    q, gate, width = q_gate, None, table.shape[1]
    if q_gate.shape[2] > k.shape[2]:
        q, gate = q_gate.chunk(2, dim=2)
        gate = gate.flatten(1).view(q.shape)
    cos, sin = (torch.cat([half, half], dim=1) for half in table[positions].chunk(2, dim=1))

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        x = (x if weight is None else _normed(x, weight, eps, zero_centered)).transpose(0, 1)
        part = x[..., :width]
        part = part * cos + torch.cat([-part[..., width // 2 :], part[..., : width // 2]], dim=-1) * sin
        return (torch.cat([part, x[..., width:]], dim=-1) if width < x.shape[2] else part).transpose(0, 1)

    return turned(q, q_weight), turned(k, k_weight), gate


@LIBRARY.backend("attention", "cudnn", limits=CUDNN_LIMITS, trains=True, imitates=True)
def attention(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    # `set_priority` would leave another order behind, and the `torch` backend would then run other kernels.
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else ANY_KERNEL):
        if batch.is_ragged:
            return by_equal_lengths(cudnn_attend, q, k, v, cache, batch)
        mixed = cudnn_attend(*(batch.in_rows(x).transpose(1, 2) for x in (q, k, v)))
        return mixed.transpose(1, 2).contiguous().flatten(0, 1)


def _experts(
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    first: int,
    experts: int,
) -> Tensor:
    """The `grouped_mm` experts, up to their sum. They mask other ranks' rows three times, even where there are none."""
    held, top_k = len(down), ids.shape[1]
    local = ids if held == experts else (ids - first) % experts
    by_expert, order = local.flatten().long().sort()
    rows, shares = x[order // top_k], weights.flatten()[order]
    counts = torch.histc(by_expert.int() if x.is_cuda else by_expert.float(), held + 1, 0, held)
    ends, elsewhere = counts[:held].cumsum(0, dtype=torch.int32), (by_expert >= held)[:, None]

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        return torch._grouped_mm(rows, weight.mT, ends).masked_fill(elsewhere, 0)

    outputs = project(activate(project(rows.masked_fill_(elsewhere, 0), up)), down) * shares[:, None]
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=x.device)
    return outputs[places].unflatten(0, ids.shape)


@LIBRARY.backend("moe", limits=GROUPED_LIMITS, sensitive=True, trains=True, imitates=True)
def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int) -> Tensor:
    # transformers' softmax routers end with this cast, and are otherwise the reference of `route`.
    return _experts(Swiglu.reference, x, gate_up, down, weights.to(x.dtype), ids, first, experts)


@LIBRARY.backend("moe_relu2", limits=GROUPED_LIMITS, sensitive=True, trains=True, imitates=True)
def experts_relu2(
    x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
) -> Tensor:
    # Nemotron-H's router leaves its weights in fp32.
    return _experts(Relu2.reference, x, up, down, weights, ids, first, experts).to(x.dtype)
