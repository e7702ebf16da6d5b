"""The router's projection, and the softmax and top k of its logits, with one warp for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.decode.products import matrix_product, vector_product
from layersim.kernels.decode.tiles import router_tile
from layersim.kernels.launch import ceil_div, power_of_two, require, sizes
from layersim.kernels.top_k import NO_KEY, expert_of, keys_of, logit_of


@triton.jit(do_not_specialize=["tokens"])
def layersim_router(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    tokens: int,
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, part = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    if TOKENS == 1:
        result = vector_product(x + tl.program_id(1) * X_STRIDE, weight, row, INPUTS, COLUMNS)[None, :]
    else:
        start = part * (INPUTS // PARTS)
        vectors, rows = x + token * X_STRIDE + start, weight + row * INPUTS + start
        result = matrix_product(vectors, token < tokens, rows, INPUTS // PARTS, COLUMNS)
    tl.store(parts + (token[:, None] * PARTS + part) * EXPERTS + row[None, :], result, token[:, None] < tokens)


@triton.jit
def layersim_route(
    parts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    expert, choice = tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
    logits = tl.zeros([COLUMNS], tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(parts + token * STRIDE + part * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    logits = tl.where(expert < EXPERTS, logits.to(tl.bfloat16).to(tl.float32), -float("inf"))
    keys = keys_of(logits, expert, EXPERTS)
    chosen = tl.zeros([CHOICES], tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.max(keys, 0)
        if place == 0:
            largest = logit_of(best)
        chosen = tl.where(choice == place, best, chosen)
        keys = tl.where(keys == best, NO_KEY, keys)
    shares = tl.where(choice < TOP_K, tl.exp(logit_of(chosen) - largest), 0.0)
    total = tl.sum(shares, 0) if RENORMALIZE else tl.sum(tl.exp(logits - largest), 0)
    tl.store(weights + token * TOP_K + choice, shares / total, choice < TOP_K)
    tl.store(ids + token * TOP_K + choice, expert_of(chosen), choice < TOP_K)


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The largest softmax weights (fp32) of logits [tokens, experts] and their ids (int32): [tokens, top_k]."""
    require("logits", logits, sizes("logits", logits, 2))
    return _route(logits[:, None], top_k, renormalize)


def linear_route(x: Tensor, weight: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """`route` of the logits of x [tokens, inputs]. The top k adds up the parts of a split projection as it reads."""
    (tokens, inputs), experts = sizes("x", x, 2), len(weight)
    stride = require("x", x, (tokens, inputs))[0]
    require("weight", weight, (experts, inputs), dense=True)
    if inputs % 512 or experts % 32:
        raise ValueError(f"inputs must be a multiple of 512, and experts one of 32, not {inputs} and {experts}")
    tile, count = router_tile(tokens, inputs)
    parts = x.new_empty(tokens, count, experts, dtype=torch.float32)
    layersim_router[experts // tile.rows, ceil_div(tokens, tile.tokens), count](
        x, weight, parts, tokens, stride, inputs, experts, count, *tile[:3], **tile.options
    )
    return _route(parts, top_k, renormalize)


def _route(parts: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, count, experts = parts.shape
    weights, ids = (parts.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    blocks = power_of_two(experts), power_of_two(top_k)
    layersim_route[(tokens,)](
        parts, weights, ids, parts.stride(0), experts, count, top_k, renormalize, *blocks, num_warps=1
    )
    return weights, ids
