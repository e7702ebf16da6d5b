"""One token of a Gated DeltaNet layer between its projections: the conv, the state's update and the gated norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.gates import gate_inputs, softplus
from layersim.kernels.gdn_inputs import L2_EPS
from layersim.kernels.launch import require, sizes
from layersim.kernels.sigmoid import sigmoid

LINE = 32
"""The fp32 values in a cache line."""
REGISTERS = 128
"""With no more than this for each thread, two programs fit on an SM."""


@triton.jit
def _window(
    x: tl.tensor, past: tl.tensor, weight: tl.tensor, channel: tl.tensor, PAST_STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The conv's inputs, the oldest first, and its weights: each [WIDTH, channels]."""
    tap = tl.arange(0, WIDTH)[:, None]
    inputs = tl.load(tl.where(tap < WIDTH - 1, past + tap * PAST_STRIDE, x) + channel[None, :])
    return inputs, tl.load(weight + channel[None, :] * WIDTH + tap)


@triton.jit
def _convolved(inputs: tl.tensor, weights: tl.tensor) -> tl.tensor:
    mixed = tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 0)
    return mixed * sigmoid(mixed)


@triton.jit
def _shift(
    past: tl.tensor, inputs: tl.tensor, channel: tl.tensor, wanted: tl.tensor, PAST_STRIDE: tl.constexpr
) -> None:
    tap = tl.arange(0, inputs.shape[0])[:, None]
    tl.store(past + (tap - 1) * PAST_STRIDE + channel[None, :], inputs, (tap > 0) & wanted)


@triton.jit
def layersim_gdn_step(
    x: tl.tensor,
    weight: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    pool: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
    readers: tl.tensor,
    out: tl.tensor,
    eps: float,
    l2_eps: float,
    X_STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    PAST_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    POOL_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    Z_HEAD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    LINE: tl.constexpr,
) -> None:
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    group: tl.constexpr = HEADS // KEY_HEADS
    lines: tl.constexpr = KEY_DIM // LINE
    row = tl.arange(0, DIM)
    slot = tl.load(slots + token).to(tl.int64)
    out += (token * HEADS + head) * DIM + row
    if slot == 0:
        tl.store(out, tl.zeros([DIM], tl.float32))
        return

    # Each row of the state is cut into lines, so that few threads share a row and its sums need few shuffles.
    column = tl.arange(0, lines)[None, :, None] * LINE + tl.arange(0, LINE)[None, None, :]
    states = pool + slot * POOL_STRIDE + (head * DIM + row[:, None, None]) * KEY_DIM + column
    x, past = x + token * X_STRIDE, cache + slot * CACHE_STRIDE
    q_channel = head // group * KEY_DIM + tl.arange(0, KEY_DIM)
    k_channel, v_channel = q_channel + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * DIM + row
    q_inputs, q_weights = _window(x, past, weight, q_channel, PAST_STRIDE, WIDTH)
    k_inputs, k_weights = _window(x, past, weight, k_channel, PAST_STRIDE, WIDTH)
    v_inputs, v_weights = _window(x, past, weight, v_channel, PAST_STRIDE, WIDTH)
    gate = tl.load(z + token * Z_STRIDE + head * Z_HEAD_STRIDE + row).to(tl.float32)
    scale = tl.load(norm_weight + row).to(tl.float32)
    state = tl.load(states)
    b, a, rate = gate_inputs((ba, a_log, dt_bias), token, head, head < HEADS, BA_STRIDE, HEADS)

    q, k, v = _convolved(q_inputs, q_weights), _convolved(k_inputs, k_weights), _convolved(v_inputs, v_weights)
    # Several value heads read the conv state of one q and k. The last to have read it shifts it, and resets the count.
    tl.debug_barrier()
    counter = readers + token * HEADS + head // group
    last = tl.atomic_add(counter, 1, sem="relaxed") == group - 1

    q = tl.reshape(q * tl.rsqrt((tl.sum(q * q, 0) + l2_eps) * KEY_DIM), [1, lines, LINE])
    k = tl.reshape(k * tl.rsqrt(tl.sum(k * k, 0) + l2_eps), [1, lines, LINE])
    state = state.to(tl.float32) * tl.exp(rate * softplus(a))
    change = sigmoid(b) * (v - tl.sum(tl.sum(state * k, 1), 1))
    state += change[:, None, None] * k
    tl.store(states, state)
    mixed = tl.sum(tl.sum(state * q, 1), 1)
    tl.store(out, mixed * tl.rsqrt(tl.sum(mixed * mixed, 0) / DIM + eps) * scale * gate * sigmoid(gate))
    _shift(past, v_inputs, v_channel, True, PAST_STRIDE)
    _shift(past, q_inputs, q_channel, last, PAST_STRIDE)
    _shift(past, k_inputs, k_channel, last, PAST_STRIDE)
    tl.store(counter, 0, last)


def gdn_step(
    x: Tensor,
    weight: Tensor,
    cache: Tensor,
    slots: Tensor,
    ba: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    z: Tensor,
    norm_weight: Tensor,
    readers: Tensor,
    eps: float,
) -> Tensor:
    """Updates cache and pool at each token's slot, and returns [tokens, heads * dim]. A token with slot 0 gives zeros.

    readers is int32 [tokens, heads]. It must hold zeros, and holds zeros again afterwards.
    """
    (tokens, channels), (count, heads, dim, key_dim) = sizes("x", x, 2), sizes("pool", pool, 4)
    width, key_heads = sizes("weight", weight, 2)[1], (channels - heads * dim) // (2 * key_dim)
    require("weight", weight, (channels, width), dense=True)
    require("slots", slots, (tokens,), torch.int32, dense=True)
    require("readers", readers, (tokens, heads), torch.int32, dense=True)
    require("a state", pool[0], (heads, dim, key_dim), None, dense=True)
    for name, vector, size in (("a_log", a_log, heads), ("dt_bias", dt_bias, heads), ("norm_weight", norm_weight, dim)):
        require(name, vector, (size,), None)
    strides = (
        require("x", x, (tokens, channels))[0],
        *require("cache", cache, (count, width - 1, channels))[:2],
        require("ba", ba, (tokens, 2 * heads))[0],
        pool.stride(0),
        *require("z", z, (tokens, heads, dim))[:2],
    )
    out = x.new_empty(tokens, heads * dim)
    tensors = x, weight, cache, slots, ba, a_log, dt_bias, pool, z, norm_weight, readers, out
    layersim_gdn_step[heads, tokens](
        *tensors, eps, L2_EPS, *strides, width, key_heads, heads, key_dim, dim, LINE, num_warps=8, maxnreg=REGISTERS
    )
    return out
