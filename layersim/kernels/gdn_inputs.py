"""The gated delta rule's inputs: split, L2 norm and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import TILE_ELEMENTS, ceil_div, power_of_two, require, sizes, whole_row

L2_EPS = 1e-6


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the slowest decays, so those take the series of log1p.
    series = small * (1.0 - small * (0.5 - small / 3.0))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))


@triton.jit(do_not_specialize=["tokens"])
def layersim_gdn_inputs(
    qkv: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    tokens: int,
    eps: float,
    QKV_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATE_COLUMNS: tl.constexpr,
) -> None:
    # Each block of tokens has a program for every head of q, k and v, and one more for the gates.
    heads = 2 * KEY_HEADS + VALUE_HEADS
    part = tl.program_id(0) % (heads + 1)
    row = (tl.program_id(0) // (heads + 1)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    if part < 2 * KEY_HEADS:
        in_key = (row < tokens) & (column < KEY_DIM)
        keys = tl.load(qkv + row * QKV_STRIDE + part * KEY_DIM + column, in_key, 0.0).to(tl.float32)
        normed = keys * tl.rsqrt(tl.sum(keys * keys, 1)[:, None] + eps)
        place = (row * KEY_HEADS + part % KEY_HEADS) * KEY_DIM + column
        if part < KEY_HEADS:
            tl.store(q + place, normed, in_key)
        else:
            tl.store(k + place, normed, in_key)
    elif part < heads:
        in_value = (row < tokens) & (column < VALUE_DIM)
        channel = (part - 2 * KEY_HEADS) * VALUE_DIM + column
        values = tl.load(qkv + row * QKV_STRIDE + 2 * KEY_HEADS * KEY_DIM + channel, in_value)
        tl.store(v + row * VALUE_HEADS * VALUE_DIM + channel, values, in_value)
    else:
        head = tl.arange(0, GATE_COLUMNS)[None, :]
        in_gates = (row < tokens) & (head < VALUE_HEADS)
        b = tl.load(ba + row * BA_STRIDE + head, in_gates, 0.0).to(tl.float32)
        a = tl.load(ba + row * BA_STRIDE + VALUE_HEADS + head, in_gates, 0.0).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head, head < VALUE_HEADS, 0.0).to(tl.float32))
        bias = tl.load(dt_bias + head, head < VALUE_HEADS, 0.0).to(tl.float32)
        tl.store(log_decay + row * VALUE_HEADS + head, -rate * _softplus(a + bias), in_gates)
        tl.store(beta + row * VALUE_HEADS + head, tl.sigmoid(b), in_gates)


def gdn_inputs(
    qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
) -> tuple[Tensor, ...]:
    """qkv [tokens, channels] and ba [tokens, 2 * heads] to contiguous q, k, v, and fp32 log_decay and beta."""
    tokens, channels = shape = sizes("qkv", qkv, 2)
    (heads,) = sizes("a_log", a_log, 1)
    value_dim, left_over = divmod(channels - 2 * key_heads * key_dim, heads)
    if left_over or min(key_heads, key_dim, value_dim) < 1:
        raise ValueError(
            f"qkv's {channels} channels are not 2 x {key_heads} heads of {key_dim} and {heads} value heads"
        )
    strides = require("qkv", qkv, shape)[0], require("ba", ba, (tokens, 2 * heads))[0]
    require("a_log", a_log, (heads,), dtype=None)
    require("dt_bias", dt_bias, (heads,), dtype=None)
    columns, _ = whole_row(max(key_dim, value_dim))
    rows = max(TILE_ELEMENTS // columns, 1)
    results = (
        qkv.new_empty(tokens, key_heads, key_dim),
        qkv.new_empty(tokens, key_heads, key_dim),
        qkv.new_empty(tokens, heads, value_dim),
        qkv.new_empty(tokens, heads, dtype=torch.float32),
        qkv.new_empty(tokens, heads, dtype=torch.float32),
    )
    constants = *strides, key_heads, key_dim, heads, value_dim, rows, columns, power_of_two(heads)
    programs = ceil_div(tokens, rows) * (2 * key_heads + heads + 1)
    layersim_gdn_inputs[(programs,)](qkv, ba, a_log, dt_bias, *results, tokens, L2_EPS, *constants)
    return results
