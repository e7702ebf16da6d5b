"""Comba, a delta rule that reads the state with a separate key before it decays, and the op that makes its inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.ops.scan import DeltaRule, decay_rates, for_each_value_head, l2_normed, low_rank_scan
from layersim.spec.calls import Shape


class CombaInputs(Op):
    name = "comba_inputs"
    per_token = (0, 1, 2)

    @staticmethod
    def reference(
        q: Tensor, k: Tensor, ba: Tensor, feedback: Tensor, correction: Tensor, a_log: Tensor, dt_bias: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns q - correction * p, p = k * sigmoid(feedback), and log_decay and beta as `gdn_inputs` does.

        q and k are [tokens, key_heads, key_dim]; feedback and correction are [key_heads].
        """
        p = k.float() * feedback.float().sigmoid()[:, None]
        b, a = ba.float().chunk(2, dim=1)
        log_decay = -a_log.float().exp() * F.softplus(a + dt_bias.float())
        return (q - correction[:, None] * p).to(q.dtype), p.to(k.dtype), log_decay, b.sigmoid()

    def shape(self, q: Tensor, k: Tensor, ba: Tensor, *rest: Any) -> Shape:
        return Shape.of(len(q), key_heads=q.shape[1], value_heads=ba.shape[1] // 2, key_dim=q.shape[2])

    def outputs(self, q: Tensor, k: Tensor, ba: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return empty(q), empty(k), *(empty(ba, len(ba), ba.shape[1] // 2, dtype=torch.float32) for _ in range(2))

    def bytes(self, shape: Shape) -> float:
        keys = shape["key_heads"] * shape["key_dim"]
        return shape.tokens * (4 * keys * BF16 + 2 * shape["value_heads"] * (BF16 + FP32))

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        key_heads, heads = shape["key_heads"], shape["value_heads"]
        q, k = (make.normal(shape.tokens, key_heads, shape["key_dim"]) for _ in range(2))
        ba, a_log = make.normal(shape.tokens, 2 * heads), make.normal(heads, dtype=torch.float32)
        return q, k, ba, make.normal(key_heads), make.normal(key_heads), a_log, make.normal(heads)


class Comba(DeltaRule):
    name, decay_at, state_at = "comba", 4, 6
    consumes = (6,)

    @staticmethod
    def reference(
        q: Tensor, k: Tensor, v: Tensor, p: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """L2-normalises q, k and p. For each token: S = S exp(log_decay) + beta (v - S p) k^T; out = S q / sqrt(dim).

        p is shaped like k. The rest, and the results, are as for `gdn`.
        """
        q, k, p = (for_each_value_head(l2_normed(x.float()), v.shape[1]) for x in (q, k, p))
        beta, log_decay = beta[..., None], log_decay[..., None]
        out, state = low_rank_scan(q * q.shape[2] ** -0.5, k, beta * v, -beta * p, k, log_decay, state, batch)
        return out.to(v.dtype), state

    def gate_bytes(self, shape: Shape) -> int:
        return shape["key_heads"] * shape["key_dim"] * BF16 + 2 * shape["value_heads"] * FP32

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        # Far enough from k to tell the two apart, and near enough for the state to stay bounded.
        p = k + make.normal(*k.shape, std=0.5)
        return p, -make.uniform(len(k), heads) * decay_rates(heads, make), make.uniform(len(k), heads)
