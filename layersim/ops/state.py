"""The ops that move recurrent states between their cache and a linear mixer's scan."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape


def _dims(cache: Tensor) -> dict[str, int]:
    sizes = *cache.shape[1:], BF16 if cache.dtype == torch.bfloat16 else FP32
    return dict(zip(("heads", "value_dim", "key_dim", "cache_bytes"), sizes, strict=True))


def _state_bytes(shape: Shape) -> int:
    """The bytes of one sequence's state in the cache, plus those of its fp32 copy."""
    return shape["heads"] * shape["value_dim"] * shape["key_dim"] * (shape.get("cache_bytes", FP32) + FP32)


def _states(rows: int, shape: Shape, make: Sampler) -> Tensor:
    return make.normal(rows, shape["heads"], shape["value_dim"], shape["key_dim"], dtype=torch.float32)


def _cache(batch: Batch, shape: Shape, make: Sampler) -> Tensor:
    cache = _states(batch.layout.state_slots, shape, make)
    return cache.bfloat16() if shape.get("cache_bytes", FP32) == BF16 else cache


class StateOp(Op):
    options: ClassVar = {"cache_bytes": FP32}
    sequential = True

    def case(self, shape: Shape) -> tuple[str, ...]:
        """Caches of either dtype are estimated from the same samples."""
        return ()


class StateLoad(StateOp):
    name, eager = "state_load", True

    @staticmethod
    def reference(cache: Tensor, batch: Batch) -> Tensor:
        """The batch's rows of cache [slots, heads, value_dim, key_dim] in fp32; zeros for new sequences."""
        return cache[batch.slots].float().masked_fill_(~batch.continues[:, None, None, None], 0)

    def shape(self, cache: Tensor, batch: Batch) -> Shape:
        return self.sized(len(batch.pieces), **_dims(cache))

    def outputs(self, cache: Tensor, batch: Batch) -> Tensor:
        return empty(cache, len(batch.pieces), *cache.shape[1:], dtype=torch.float32)

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * _state_bytes(shape)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        batch = make.batch(shape, row_is_sequence=True)
        return _cache(batch, shape, make), batch


class StateStore(StateOp):
    name = "state_store"
    updates = (2,)

    @staticmethod
    def reference(out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Writes the final states to the cache and passes the scan's output on, which an engine may copy."""
        cache[batch.slots] = state.detach().to(cache.dtype)
        return out

    def shape(self, out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return self.sized(len(out), batch.lengths, **_dims(cache))

    def outputs(self, out: Tensor, *rest: Any) -> Tensor:
        return out

    def bytes(self, shape: Shape) -> float:
        return len(shape.lengths) * _state_bytes(shape)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * shape["heads"] * shape["value_dim"],)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        batch = make.batch(shape)
        out = make.normal(shape.tokens, shape["heads"], shape["value_dim"])
        return out, _states(len(batch.pieces), shape, make), _cache(batch, shape, make), batch


class StateCarry(Op):
    """With `--cp`, a scan starts from zero, and this adds the share of the state that other ranks hand over later."""

    name = "state_carry"
    sequential = True

    @staticmethod
    def reference(out: Tensor, reads: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """out [tokens, heads, value_dim] plus each token's state times its reads [tokens, heads, key_dim].

        states is fp32 [sequences, heads, value_dim, key_dim], and may be rounded to the dtype of out.
        """
        pairs = zip(reads.split(batch.lengths), states.to(out.dtype), strict=True)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (out, reads, states)):
            return out + torch.cat([torch.einsum("thk,hvk->thv", own, state) for own, state in pairs])
        out = out.clone(memory_format=torch.contiguous_format)
        for rows, (own, state) in zip(out.split(batch.lengths), pairs, strict=True):
            rows.transpose(0, 1).baddbmm_(own.transpose(0, 1), state.mT)
        return out

    def shape(self, out: Tensor, reads: Tensor, states: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(out), batch.lengths, heads=out.shape[1], value_dim=out.shape[2], key_dim=reads.shape[2])

    def flops(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["heads"] * shape["value_dim"] * shape["key_dim"]

    def bytes(self, shape: Shape) -> float:
        values, keys = shape["value_dim"], shape["key_dim"]
        return shape["heads"] * (shape.tokens * (2 * values + keys) * BF16 + len(shape.lengths) * values * keys * FP32)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (len(shape.lengths),)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        batch, rows = make.batch(shape), (shape.tokens, shape["heads"])
        reads = make.normal(*rows, shape["key_dim"], std=shape["key_dim"] ** -0.5)
        return make.normal(*rows, shape["value_dim"]), reads, _states(len(batch.pieces), shape, make), batch
