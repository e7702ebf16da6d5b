"""The router's softmax and top k, with a kernel for each pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from layersim.kernels.launch import ceil_div, power_of_two, require, sizes
from layersim.kernels.top_k import NO_KEY, expert_of, keys_of, logit_of

TILE_LOGITS = 2048


@triton.jit(do_not_specialize=["tokens"])
def layersim_top_experts(
    logits: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, place = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PLACES)[None, :]
    values = tl.load(logits + row * STRIDE + expert, (row < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    keys = keys_of(values, expert, EXPERTS)
    chosen = tl.zeros([ROWS, PLACES], tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.max(keys, 1)[:, None]
        chosen, keys = tl.where(place == index, best, chosen), tl.where(keys == best, NO_KEY, keys)
    top = tl.where(place < TOP_K, logit_of(chosen), float("-inf"))
    largest = tl.max(top, 1)[:, None]
    shares = tl.exp(top - largest)
    total = tl.sum(shares if RENORMALIZE else tl.where(expert < EXPERTS, tl.exp(values - largest), 0.0), 1)
    inside = (row < tokens) & (place < TOP_K)
    tl.store(weights + row * TOP_K + place, shares / total[:, None], inside)
    tl.store(ids + row * TOP_K + place, expert_of(chosen), inside)


@triton.jit(do_not_specialize=["tokens"])
def layersim_top_experts_backward(
    logits: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    d_weights: tl.tensor,
    d_logits: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`logits` is None if the weights were renormalised, which makes them a softmax of the chosen logits alone."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (expert < EXPERTS)
    shares, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    for index in tl.static_range(TOP_K):
        here = expert == tl.load(ids + row * TOP_K + index, row < tokens, 0)
        weight = tl.load(weights + row * TOP_K + index, row < tokens, 0.0)
        product = weight * tl.load(d_weights + row * TOP_K + index, row < tokens, 0.0)
        shares, products, total = tl.where(here, weight, shares), tl.where(here, product, products), total + product
    if logits is not None:
        values = tl.load(logits + row * STRIDE + expert, inside, 0.0).to(tl.float32)
        values = tl.where(expert < EXPERTS, values, float("-inf"))
        shares = tl.exp(values - tl.max(values, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    tl.store(d_logits + row * EXPERTS + expert, products - shares * total, inside)


def _tiling(tokens: int, experts: int) -> tuple[tuple[int], int, int]:
    """The grid, and a tile's rows and columns. A row stays within one of the four warps."""
    columns = power_of_two(experts)
    rows = max(TILE_LOGITS // columns, 4)
    return (ceil_div(tokens, rows),), rows, columns


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        tokens, experts = shape = sizes("logits", logits, 2)
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k must be from 1 to the {experts} experts, not {top_k}")
        ctx.constants = require("logits", logits, shape)[0], experts, top_k
        weights, ids = (logits.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
        grid, *tile = _tiling(tokens, experts)
        layersim_top_experts[grid](
            logits, weights, ids, tokens, *ctx.constants, renormalize, *tile, power_of_two(top_k)
        )
        ctx.save_for_backward(None if renormalize else logits, weights, ids)
        ctx.set_materialize_grads(False)
        return weights, ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_weights: Tensor, d_ids: None) -> tuple[Tensor, None, None]:
        shape = len(d_weights), ctx.constants[1]
        d_logits, (grid, *tile) = d_weights.new_empty(shape, dtype=torch.bfloat16), _tiling(*shape)
        layersim_top_experts_backward[grid](
            *ctx.saved_tensors, d_weights.contiguous(), d_logits, shape[0], *ctx.constants, *tile
        )
        return d_logits, None, None


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The largest softmax weights (fp32) of bf16 logits [tokens, experts], and their ids. Ties go to the lower id."""
    return _Route.apply(logits, top_k, renormalize)
