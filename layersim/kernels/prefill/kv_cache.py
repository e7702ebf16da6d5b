"""Writes new keys and values to their rows of the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import TILE_ELEMENTS, ceil_div, power_of_two, require, sizes


@triton.jit(do_not_specialize=["tokens"])
def layersim_kv_cache(
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    tokens: int,
    K_STRIDE: tl.constexpr,
    K_HEAD_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, column = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < DIM)
    keys = tl.load(k + token * K_STRIDE + head * K_HEAD_STRIDE + column, inside)
    values = tl.load(v + token * V_STRIDE + head * V_HEAD_STRIDE + column, inside)
    target = cache + (tl.load(rows + token, token < tokens, 0) * HEADS + head) * 2 * DIM + column
    tl.store(target, keys, inside)
    tl.store(target + DIM, values, inside)


def write_kv(k: Tensor, v: Tensor, cache: Tensor, rows: Tensor) -> None:
    """k and v [tokens, heads, dim] go to the int64 `rows` of cache [rows, heads, 2 * dim]."""
    tokens, heads, dim = shape = sizes("k", k, 3)
    strides = require("k", k, shape)[:2] + require("v", v, shape)[:2]
    require("cache", cache, (len(cache), heads, 2 * dim), dense=True)
    require("rows", rows, (tokens,), dtype=None)
    columns = power_of_two(dim)
    each = max(TILE_ELEMENTS // 2 // columns, 1)
    layersim_kv_cache[ceil_div(tokens, each), heads](k, v, cache, rows, tokens, *strides, heads, dim, each, columns)
