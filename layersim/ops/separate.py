"""The ops of blocks that are laid out as transformers' are: a GEMM for each projection, and a batch axis.

Sequences of one length are the rows of that axis. Others are packed into a single row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.dense import Swiglu
from layersim.ops.fresh import FreshConv
from layersim.ops.gdn import Gdn, qkv_channels
from layersim.ops.gdn_l2 import GdnL2
from layersim.ops.low_rank_scan import DeltaRule
from layersim.spec.calls import Shape


def is_ragged(batch: Batch) -> bool:
    return len(set(batch.lengths)) > 1


def in_rows(x: Tensor, batch: Batch) -> Tensor:
    """[tokens, ...] as [rows, length, ...]."""
    return x.unflatten(0, (1 if is_ragged(batch) else len(batch.lengths), -1))


def _split(qkv: Tensor, key_heads: int, key_dim: int, value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    keys = key_heads * key_dim
    q, k, v = qkv.split([keys, keys, qkv.shape[2] - 2 * keys], dim=2)
    return q.unflatten(2, (key_heads, -1)), k.unflatten(2, (key_heads, -1)), v.unflatten(2, (value_heads, -1))


class RowConv(FreshConv):
    name = "row_conv"

    @staticmethod
    def reference(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
        """`fresh_conv`, with a result of [rows, length, channels] that may have any strides."""
        return in_rows(FreshConv.reference(x, weight, bias, batch), batch)

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return in_rows(empty(x), rest[-1])


class RowGdnInputs(Op):
    name, variant_of = "row_gdn_inputs", "gdn_inputs"

    @staticmethod
    def reference(
        qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        """The first five arguments of `row_gdn`, of qkv [rows, length, channels] and b, a [rows, length, heads]."""
        q, k, v = _split(qkv, key_heads, key_dim, len(a_log))
        beta, log_decay = b.sigmoid(), -a_log.float().exp() * F.softplus(a.float() + dt_bias)
        if (group := len(a_log) // key_heads) > 1:
            q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        return q, k, v, log_decay, beta

    @staticmethod
    def shape(qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int) -> Shape:
        rows, length, heads, value_dim = _split(qkv, key_heads, key_dim, len(a_log))[2].shape
        return Shape.of(rows * length, key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=value_dim)

    @staticmethod
    def outputs(
        qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        q, k, v = _split(qkv, key_heads, key_dim, len(a_log))
        if len(a_log) > key_heads:
            q, k = (empty(qkv, *a.shape, key_dim) for _ in range(2))
        return q, k, v, empty(a, dtype=torch.float32), empty(b)

    def bytes(self, shape: Shape) -> float:
        """q, k and v stay views, unless the key heads must be repeated."""
        keys, heads = shape["key_heads"], shape["value_heads"]
        repeated = 2 * (keys + heads) * shape["key_dim"] * (heads > keys)
        return shape.tokens * ((repeated + 3 * heads) * BF16 + heads * FP32)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The backward pass joins the gradients of q, k and v."""
        return (shape.tokens * qkv_channels(shape),)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        return self.bytes(shape), *self.drivers(shape)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        heads = shape["value_heads"]
        qkv = make.normal(1, qkv_channels(shape), shape.tokens).mT
        b, a = (make.normal(1, shape.tokens, heads) for _ in range(2))
        require_multiple(shape, "value_heads", "key_heads")
        return qkv, b, a, make.normal(heads), make.normal(heads), shape["key_heads"], shape["key_dim"]


class RowGdn(Op):
    name, variant_of = "row_gdn", "gdn"
    sequential = True
    tolerance = DeltaRule.tolerance
    setting, flops, bytes, drivers, place = Gdn.setting, Gdn.flops, Gdn.bytes, Gdn.drivers, Gdn.place
    footprint = Gdn.footprint

    @staticmethod
    def reference(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """`gdn_l2` from states of zero, without the final ones. Its tensors are [rows, length, ...], of any strides."""
        state = log_decay.new_zeros(len(batch.lengths), *v.shape[2:], k.shape[3])
        q, k, flat_v, log_decay, beta = (x.flatten(0, 1) for x in (q, k, v, log_decay, beta.float()))
        return GdnL2.reference(q, k, flat_v, log_decay, beta, state, batch)[0].reshape(v.shape)

    @staticmethod
    def shape(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Shape:
        sizes = {"key_heads": q.shape[2], "value_heads": v.shape[2], "key_dim": q.shape[3], "value_dim": v.shape[3]}
        return Shape.of(batch.tokens, batch.lengths, (), **sizes)

    @staticmethod
    def outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        return empty(v)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        *inputs, beta, _, batch = GdnL2().sample(shape, make)
        return *(in_rows(x, batch) for x in (*inputs, beta.to(make.dtype))), batch

    def comparable(self, args: tuple[Any, ...], result: Any) -> tuple[Tensor | None, ...]:
        return (result.flatten(0, 1),)


class SwigluPair(Op):
    name, variant_of = "swiglu_pair", "swiglu"
    per_token = (0, 1)
    bytes = Swiglu.bytes

    @staticmethod
    def reference(gate: Tensor, up: Tensor) -> Tensor:
        """silu(gate) * up, each [tokens, width]."""
        return F.silu(gate) * up

    @staticmethod
    def shape(gate: Tensor, up: Tensor) -> Shape:
        return Shape.of(len(gate), width=gate.shape[1])

    @staticmethod
    def outputs(gate: Tensor, up: Tensor) -> Tensor:
        return empty(gate)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, shape["width"]), make.normal(shape.tokens, shape["width"])
