"""The glue of an RWKV-7 layer, around its `dplr` scan."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.ops.dplr import LEAST_LOG_DECAY
from layersim.spec.calls import Shape

MIXES = 6
"""For the receptance, decay, key, value, learning rate and gate."""


class TokenShift(Op):
    name = "token_shift"
    updates = (1,)
    sequential = True

    @staticmethod
    def reference(x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """For each row of x [tokens, hidden], the one before it in its sequence, or zeros.

        cache [slots, hidden] holds each sequence's last row: read it where `batch.continues`, and update it.
        """
        before = x.roll(1, dims=0)
        before[batch.cu_seqlens[:-1]] = cache[batch.slots] * batch.continues[:, None]
        cache[batch.slots] = x.detach()[batch.last_rows]
        return before

    @staticmethod
    def shape(x: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(x), batch.lengths, hidden=x.shape[1])

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x)

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        hidden, batch = shape["hidden"], make.batch(shape)
        return make.normal(shape.tokens, hidden), make.normal(batch.layout.state_slots, hidden), batch


class TokenMix(Op):
    name = "token_mix"
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, before: Tensor, shares: Tensor) -> tuple[Tensor, ...]:
        """x + (before - x) * share, each [tokens, hidden], for each row of shares [6, hidden]."""
        change = before - x
        return tuple(torch.addcmul(x, change, share) for share in shares.unbind())

    @staticmethod
    def shape(x: Tensor, *rest: Any) -> Shape:
        return Shape.of(len(x), hidden=x.shape[1])

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return tuple(empty(x) for _ in range(MIXES))

    def bytes(self, shape: Shape) -> float:
        return (2 + MIXES) * shape.tokens * shape["hidden"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        size = shape.tokens, shape["hidden"]
        return make.normal(*size), make.normal(*size), make.normal(MIXES, size[1], std=0.5)


class Squash(Op):
    name = "squash"

    @staticmethod
    def reference(decay: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """tanh(decay) and sigmoid(gate), each [tokens, rank]: what lies between the factors of two projections."""
        return decay.tanh(), gate.sigmoid()

    @staticmethod
    def shape(decay: Tensor, gate: Tensor) -> Shape:
        return Shape.of(len(decay), decay_rank=decay.shape[1], gate_rank=gate.shape[1])

    @staticmethod
    def outputs(decay: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        return empty(decay), empty(gate)

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * (shape["decay_rank"] + shape["gate_rank"]) * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, shape["decay_rank"]), make.normal(shape.tokens, shape["gate_rank"])


def _heads(keys: Tensor, values: Tensor) -> Shape:
    return Shape.of(len(keys), heads=keys.shape[1], key_dim=keys.shape[2], value_dim=values.shape[2])


def _rows(count: int, dim: str, shape: Shape, make: Sampler) -> list[Tensor]:
    return [make.normal(shape.tokens, shape["heads"], shape[dim]) for _ in range(count)]


class DplrInputs(Op):
    name = "dplr_inputs"
    per_token = (0, 1, 2, 3, 4, 5)

    @staticmethod
    def reference(
        k: Tensor,
        decay: Tensor,
        rate: Tensor,
        v: Tensor,
        first_v: Tensor,
        blend: Tensor,
        k_erase: Tensor,
        k_rate: Tensor,
    ) -> tuple[Tensor, ...]:
        """Returns `dplr`'s k, v, a, b and log_decay. v moves towards the first layer's by sigmoid(blend).

        k, decay and rate are [tokens, heads, key_dim]; v, first_v and blend are [tokens, heads, value_dim];
        k_erase and k_rate are [heads, key_dim].
        """
        rate, erased = rate.float().sigmoid(), F.normalize(k.float() * k_erase, dim=-1)
        written = k * (1 + (rate - 1) * k_rate)
        blended = torch.lerp(v.float(), first_v.float(), blend.float().sigmoid())
        log_decay = LEAST_LOG_DECAY * decay.float().sigmoid()
        return tuple(x.to(k.dtype) for x in (written, blended, -erased, erased * rate, log_decay))

    @staticmethod
    def shape(k: Tensor, decay: Tensor, rate: Tensor, v: Tensor, *rest: Any) -> Shape:
        return _heads(k, v)

    @staticmethod
    def outputs(k: Tensor, decay: Tensor, rate: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        return tuple(map(empty, (k, v, k, k, k)))

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["heads"] * (7 * shape["key_dim"] + 4 * shape["value_dim"]) * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        weights = (make.normal(shape["heads"], shape["key_dim"]) for _ in range(2))
        return *_rows(3, "key_dim", shape, make), *_rows(3, "value_dim", shape, make), *weights


class DplrNorm(Op):
    name, variant_of = "dplr_norm", "gated_norm"
    per_token = (0, 1, 2, 3, 4)

    @staticmethod
    def reference(
        x: Tensor,
        v: Tensor,
        gate: Tensor,
        q: Tensor,
        k: Tensor,
        bonus: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
    ) -> Tensor:
        """(layernorm(x) * weight + bias + sum(q * k * bonus) * v) * gate for each head, to [tokens, heads * dim].

        x, v and gate are [tokens, heads, value_dim], and q and k [tokens, heads, key_dim]; the weights lack the tokens.
        """
        normed = F.layer_norm(x.float(), x.shape[2:], eps=eps) * weight + bias
        own = (q.float() * k * bonus).sum(-1, keepdim=True) * v
        return ((normed + own) * gate).flatten(1).to(x.dtype)

    @staticmethod
    def shape(x: Tensor, v: Tensor, gate: Tensor, q: Tensor, *rest: Any) -> Shape:
        return _heads(q, x)

    @staticmethod
    def outputs(x: Tensor, *rest: Any) -> Tensor:
        return empty(x, len(x), x.shape[1] * x.shape[2])

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * shape["heads"] * (2 * shape["key_dim"] + 4 * shape["value_dim"]) * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        heads, keys = shape["heads"], shape["key_dim"]
        rows = *_rows(3, "value_dim", shape, make), *_rows(2, "key_dim", shape, make)
        weight, bias = (make.normal(heads, shape["value_dim"]) for _ in range(2))
        return *rows, make.normal(heads, keys, std=keys**-0.5), weight, bias, 0.1
