"""The gated delta rule's decay and beta for a tile of tokens, which several kernels compute."""

import triton
import triton.language as tl

from layersim.kernels.gdn_inputs import _softplus as softplus


@triton.jit
def gate_inputs(
    tensors: tl.tuple, row: tl.tensor, head: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    """From ba, a_log and dt_bias to b, a with its bias, and the decay's negative rate, all in fp32."""
    ba, a_log, dt_bias = tensors
    b = tl.load(ba + row * STRIDE + head, inside, 0.0).to(tl.float32)
    a = tl.load(ba + row * STRIDE + HEADS + head, inside, 0.0).to(tl.float32)
    a += tl.load(dt_bias + head, head < HEADS, 0.0).to(tl.float32)
    return b, a, -tl.exp(tl.load(a_log + head, head < HEADS, 0.0).to(tl.float32))


@triton.jit
def store_gates(
    tensors: tl.tuple,
    log_decay: tl.tensor,
    beta: tl.tensor,
    first: tl.tensor,
    end: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, head = first.to(tl.int64) + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < end) & (head < HEADS)
    b, a, rate = gate_inputs(tensors, row, head, inside, STRIDE, HEADS)
    tl.store(log_decay + row * HEADS + head, rate * softplus(a), inside)
    tl.store(beta + row * HEADS + head, tl.sigmoid(b), inside)
