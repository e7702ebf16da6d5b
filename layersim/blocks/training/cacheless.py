"""Training for any block. The blocks make the same calls as in a prefill, and this class leaves out the caches."""

from typing import Any

import torch
from torch import Tensor

from layersim.blocks.context import Ops
from layersim.ops.batch import Batch


class CachelessOps(Ops):
    """In training, the caches that the blocks pass have no rows."""

    def conv(self, x: Tensor, weight: Tensor, cache: Tensor, batch: Batch, *bias: Tensor) -> Tensor:
        return self.call("conv", x, weight, None, batch, *bias)

    def token_shift(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.call("token_shift", x, None, batch)

    def state_load(self, cache: Tensor, batch: Batch) -> Tensor:
        """Returns zeros that all layers share. No backend that trains writes to them."""

        def zeros() -> Tensor:
            state = self._context.empty(len(batch.pieces), *cache.shape[1:], dtype=torch.float32)
            return state if state.is_meta else state.zero_()

        return batch.memo(("zero state", cache.shape), zeros)

    def state_store(self, out: Tensor, *rest: Any) -> Tensor:
        return out

    def kv_cache(self, *args: Any) -> None:
        """Without prefixes, `attention` reads only its own keys and values."""
