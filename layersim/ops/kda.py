"""Kimi delta attention: the gated delta rule with a decay for each key channel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Sampler
from layersim.ops.batch import Batch
from layersim.ops.scan import DeltaRule, decay_rates, for_each_value_head, l2_normed, low_rank_scan
from layersim.spec.calls import Shape


class Kda(DeltaRule):
    name, decay_at, decay_is_rate, state_at = "kda", 5, True, 7
    consumes = (2, 7)

    @staticmethod
    def reference(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        """L2-normalises q and k. For each token: S *= decay; S += sigmoid(b) (v - S k) k^T; out = S q / sqrt(key_dim).

        decay = exp(-exp(a_log) softplus(a + dt_bias)), of a [tokens, value_heads, key_dim], a_log [value_heads] and
        dt_bias [value_heads * key_dim]; b is [tokens, value_heads]. The rest, and the results, are as for `gdn`.
        """
        q, k = (for_each_value_head(l2_normed(x.float()), v.shape[1]) for x in (q, k))
        log_decay = -a_log.float().exp()[:, None] * F.softplus(a.float() + dt_bias.view(a.shape[1:]))
        beta = b.float().sigmoid()[..., None]
        erase = -beta * k * log_decay.exp()
        out, state = low_rank_scan(q * q.shape[2] ** -0.5, k, beta * v, erase, k, log_decay, state, batch)
        return out.to(v.dtype), state

    def gate_bytes(self, shape: Shape) -> int:
        return shape["value_heads"] * (shape["key_dim"] + 1) * BF16

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        tokens, _, dim = k.shape
        a, b = make.normal(tokens, heads, dim), make.normal(tokens, heads)
        return a, b, decay_rates(heads, make).log(), make.normal(heads * dim, dtype=torch.float32)
