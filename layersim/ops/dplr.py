"""The delta rule with a diagonal plus low-rank transition."""

import math
from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.ops.gdn import Gdn, l2_normed
from layersim.ops.low_rank_scan import DeltaRule, decay_rates, low_rank_scan
from layersim.spec.calls import Shape

LEAST_LOG_DECAY = -math.exp(-0.5)
"""RWKV-7's bound, under which a kernel can take longer chunks without overflow."""


class Dplr(Op):
    name = "dplr"
    consumes = (6,)
    sequential = True
    tolerance, place = DeltaRule.tolerance, Gdn.place

    @staticmethod
    def reference(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        log_decay: Tensor,
        state: Tensor,
        batch: Batch,
        bounded: bool,
    ) -> tuple[Tensor, Tensor]:
        """For each token: S = S exp(log_decay) + (S a) b^T + v k^T; out = S q, without a scale.

        q, k, a, b and log_decay are [tokens, heads, key_dim]; v is [tokens, heads, value_dim]; state is fp32
        [sequences, heads, value_dim, key_dim]. `bounded` promises that log_decay is at least -exp(-0.5).
        """
        out, state = low_rank_scan(q, k, v, a, b, log_decay, state, batch)
        return out.to(v.dtype), state

    @staticmethod
    def shape(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Shape:
        *_, batch, bounded = rest
        sizes = {"heads": q.shape[1], "key_dim": q.shape[2], "value_dim": v.shape[2]}
        return Shape.of(len(q), batch.lengths, (), **sizes, bounded=bounded)

    @staticmethod
    def outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return empty(v), empty(rest[3])

    def flops(self, shape: Shape) -> float:
        return 8 * shape.tokens * shape["heads"] * shape["key_dim"] * shape["value_dim"]

    def bytes(self, shape: Shape) -> float:
        keys, values = shape["key_dim"], shape["value_dim"]
        states = 2 * len(shape.lengths) * keys * values * FP32
        return shape["heads"] * (shape.tokens * (5 * keys + 2 * values) * BF16 + states)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """A head of one sequence is serial work."""
        state = shape["key_dim"] * shape["value_dim"]
        return max(shape.lengths) * shape["key_dim"], len(shape.lengths) * shape["heads"] * state

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        tokens, heads, dim, batch = shape.tokens, shape["heads"], shape["key_dim"], make.batch(shape)
        q, k, erased = (l2_normed(make.normal(tokens, heads, dim)) for _ in range(3))
        b = (erased * make.uniform(tokens, heads, dim)).to(make.dtype)
        least = LEAST_LOG_DECAY if shape["bounded"] else -4.0
        log_decay = (least * make.uniform(tokens, heads, dim) * decay_rates(heads, make)[:, None]).to(make.dtype)
        v = make.normal(tokens, heads, shape["value_dim"])
        state = make.normal(len(batch.pieces), heads, shape["value_dim"], dim, dtype=torch.float32)
        return q, k, v, -erased, b, log_decay, state, batch, bool(shape["bounded"])
