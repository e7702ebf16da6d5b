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
