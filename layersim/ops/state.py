"""The hand-over between a linear mixer's scan and the cache of recurrent states."""

from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import FP32, Op, Sampler, empty
from layersim.ops.batch import Batch
from layersim.spec.calls import Shape


def _dims(cache: Tensor) -> dict[str, int]:
    return dict(zip(("heads", "value_dim", "key_dim"), cache.shape[1:], strict=True))


def _state_bytes(shape: Shape) -> int:
    return shape["heads"] * shape["value_dim"] * shape["key_dim"] * FP32


def _states(rows: int, shape: Shape, make: Sampler) -> Tensor:
    return make.normal(rows, shape["heads"], shape["value_dim"], shape["key_dim"], dtype=torch.float32)


class StateLoad(Op):
    name = "state_load"
    sequential = True

    @staticmethod
    def reference(cache: Tensor, batch: Batch) -> Tensor:
        """The batch's rows of cache [slots, heads, value_dim, key_dim]; zeros for sequences that start here."""
        return cache[batch.slots].masked_fill_(~batch.continues[:, None, None, None], 0)

    @staticmethod
    def shape(cache: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(batch.pieces), (), (), **_dims(cache))

    @staticmethod
    def outputs(cache: Tensor, batch: Batch) -> Tensor:
        return empty(cache, len(batch.pieces), *cache.shape[1:])

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * _state_bytes(shape)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        batch = make.batch(shape, row_is_sequence=True)
        return _states(batch.layout.state_slots, shape, make), batch


class StateStore(Op):
    name = "state_store"
    updates = (2,)
    sequential = True

    @staticmethod
    def reference(out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Writes the final states to the cache and passes the scan's output on, which an engine may copy."""
        cache[batch.slots] = state.detach()
        return out

    @staticmethod
    def shape(out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(out), batch.lengths, (), **_dims(cache))

    @staticmethod
    def outputs(out: Tensor, *rest: Any) -> Tensor:
        return out

    def bytes(self, shape: Shape) -> float:
        return 2 * len(shape.lengths) * _state_bytes(shape)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * shape["heads"] * shape["value_dim"],)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        batch = make.batch(shape)
        out = make.normal(shape.tokens, shape["heads"], shape["value_dim"])
        return (
            out,
            _states(len(batch.pieces), shape, make),
            _states(batch.layout.state_slots, shape, make),
            batch,
        )
