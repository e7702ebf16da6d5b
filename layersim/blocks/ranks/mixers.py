"""The mixers' steps that reach across a sequence, for a rank that holds only two parts of it."""

from typing import Any, cast

import torch
from torch import Tensor

from layersim.blocks.context import Ops
from layersim.ops import OPS
from layersim.ops.exchanges.context import SplitBatch
from layersim.ops.scan import Scan


def attention(ops: Ops, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: SplitBatch, *options: Any) -> Tensor:
    """The rank caches its own keys. Each part has all earlier tokens as its prefix."""
    ops.kv_cache(k, v, cache, batch.stored)
    whole = ops.gather_keys(k, v, cache, batch)
    if batch.cached:
        return ops.attention(q, k, v, whole, batch, *options)
    return ops.attention(q, *whole.chunk(2, dim=-1), cache, batch, *options)


def conv(ops: Ops, x: Tensor, weight: Tensor, batch: SplitBatch, bias: Tensor | None = None) -> Tensor:
    halo = ops.halo(x, weight.shape[1] - 1, batch)
    if batch.cached:
        return ops.conv(x, weight, halo, batch.apart, *() if bias is None else (bias,))
    return ops.call("conv", x, weight, None, batch.apart, bias, halo.narrow(0, 1, batch.sequences))


def scan(ops: Ops, name: str, inputs: tuple[Tensor, ...], cache: Tensor, batch: SplitBatch, *settings: Any) -> Tensor:
    """No part waits for the one before it, because a scan is linear in its first state.

    One scan starts from zero. A second starts from the identity and writes nothing, so it gives what each token reads
    of the first state, and what the part's end keeps of it.
    """
    op, (_, heads, value_dim, key_dim) = cast(Scan, OPS[name]), cache.shape
    at = op.values_at

    def run(own: tuple[Tensor, ...], rows: int, diagonal: float) -> tuple[Tensor, Tensor]:
        size = 1 + batch.sequences, heads, rows, key_dim
        table = batch.memo((size, diagonal), lambda: _diagonal(size, diagonal, batch.device))
        first = ops.state_load(table, batch.apart) if batch.cached else table.narrow(0, 1, batch.sequences)
        return ops.call(name, *own, first, batch.apart, *settings)

    def zeros() -> Tensor:
        values = torch.empty(batch.tokens, heads, key_dim, dtype=inputs[at].dtype, device=batch.device)
        return values if values.is_meta else values.zero_()

    nothing = zeros() if batch.cached and at in op.consumes else batch.memo(("no values", heads, key_dim), zeros)
    out, ends = run(inputs, value_dim, 0)
    reads, transitions = run((*inputs[:at], nothing, *inputs[at + 1 :]), key_dim, 1)
    starts, lasts = ops.hand_over(ends, transitions, batch)
    return ops.state_store(ops.state_carry(out, reads, starts, batch.apart), lasts, cache, batch.stored)


def _diagonal(size: tuple[int, ...], value: float, device: torch.device) -> Tensor:
    states = torch.empty(size, dtype=torch.float32, device=device)
    if not states.is_meta:
        states.zero_().diagonal(dim1=2, dim2=3).fill_(value)
    return states
