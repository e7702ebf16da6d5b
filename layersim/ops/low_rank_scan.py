"""The recurrence that KDA, Comba and DPLR are cases of, in plain PyTorch, and what their ops share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.gdn import Gdn
from layersim.spec.calls import Shape

CHUNK_TOKENS = 32
"""A decay for each channel needs [tokens, tokens, key_dim] values for each head of a chunk."""


def low_rank_scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, log_decay: Tensor, states: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """For each token: S = S exp(log_decay) + (S a) b^T + v k^T; out = S q. In fp32.

    The inputs are [tokens, heads, dim], where log_decay's dim is key_dim or 1.
    states is [sequences, heads, value_dim, key_dim].
    """
    inputs = [x.float().transpose(0, 1).split(batch.lengths, dim=1) for x in (q, k, v, a, b, log_decay)]
    outs, finals = [], []
    for state, *sequence in zip(states, *inputs, strict=True):
        for chunk in zip(*(x.split(CHUNK_TOKENS, dim=1) for x in sequence), strict=True):
            out, state = _advance(state, *chunk)
            outs.append(out.transpose(0, 1))
        finals.append(state)
    return torch.cat(outs).contiguous(), torch.stack(finals)


def _advance(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, a, b, log_decay = chunk
    tokens = q.shape[1]
    # Row t + 1 is the decay up to and including token t. `a` reads the state a token earlier than q does.
    since_start = F.pad(log_decay.cumsum(1), (0, 0, 1, 0))
    unwritten = torch.ones(tokens + 1, tokens, dtype=torch.bool, device=q.device).triu()[..., None]
    between = (since_start[:, :, None] - since_start[:, None, 1:]).masked_fill(unwritten, -torch.inf).exp()
    kept, via_k, via_b = since_start.exp(), between * k[:, None], between * b[:, None]

    def scores(reader: Tensor, written: Tensor) -> Tensor:
        return (written @ reader[..., None])[..., 0]

    # What a token reads with `a` depends on what earlier ones read: a unit lower triangular system.
    known = (a * kept[:, :-1]) @ state.mT + scores(a, via_k[:, :-1]) @ v
    read = torch.linalg.solve_triangular(-scores(a, via_b[:, :-1]), known, upper=False, unitriangular=True)
    out = (q * kept[:, 1:]) @ state.mT + scores(q, via_k[:, 1:]) @ v + scores(q, via_b[:, 1:]) @ read
    return out, state * kept[:, -1:] + v.mT @ via_k[:, -1] + read.mT @ via_b[:, -1]


def for_each_value_head(x: Tensor, heads: int) -> Tensor:
    """Consecutive value heads share a key head."""
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def decay_rates(heads: int, make: Sampler) -> Tensor:
    """For samples: heads that range from remembering thousands of tokens to forgetting within a few."""
    return torch.logspace(-3.5, 0, heads, device=make.device)


class DeltaRule(Op):
    """An op whose arguments start with q, k and v, and end with the states and the batch."""

    sequential = True
    tolerance = 0.02
    """Kernels round the normalised keys, the solved system and each chunk's state to bf16."""
    flops, drivers, place, footprint = Gdn.flops, Gdn.drivers, Gdn.place, Gdn.footprint

    @staticmethod
    def shape(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Shape:
        (tokens, key_heads, key_dim), (_, value_heads, value_dim) = q.shape, v.shape
        sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_dim": key_dim, "value_dim": value_dim}
        return Shape.of(tokens, rest[-1].lengths, (), **sizes)

    @staticmethod
    def outputs(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return empty(v), empty(rest[-2])

    def bytes(self, shape: Shape) -> float:
        values = shape["value_heads"] * shape["value_dim"]
        token_bytes = 2 * (shape["key_heads"] * shape["key_dim"] + values) * BF16 + self.gate_bytes(shape)
        return shape.tokens * token_bytes + 2 * len(shape.lengths) * values * shape["key_dim"] * FP32

    def gate_bytes(self, shape: Shape) -> int:
        """A token's inputs other than q, k and v."""
        raise NotImplementedError

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        tokens, heads, batch = shape.tokens, shape["value_heads"], make.batch(shape)
        q, k = (make.normal(tokens, shape["key_heads"], shape["key_dim"]) for _ in range(2))
        state = make.normal(len(batch.pieces), heads, shape["value_dim"], shape["key_dim"], dtype=torch.float32)
        require_multiple(shape, "value_heads", "key_heads")
        return q, k, make.normal(tokens, heads, shape["value_dim"]), *self.sample_gates(k, heads, make), state, batch

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        raise NotImplementedError
