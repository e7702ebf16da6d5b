"""Training beneath the blocks: their calls stay the same, and are answered without the caches."""

from typing import Any

import torch
from torch import Tensor

from layersim.blocks.context import Ops
from layersim.ops.batch import Batch


class CachelessOps(Ops):
    """The caches that it is handed have no rows."""

    def conv(self, x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.call("fresh_conv", x, weight, None, batch)

    def conv_bias(self, x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.call("fresh_conv", x, weight, bias, batch)

    def token_shift(self, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return self.call("fresh_shift", x, batch)

    def state_load(self, cache: Tensor, batch: Batch) -> Tensor:
        """Zeros that all layers share. No backend that trains writes to them."""

        def zeros() -> Tensor:
            state = self._context.empty(len(batch.pieces), *cache.shape[1:], dtype=torch.float32)
            return state if state.is_meta else state.zero_()

        return batch.memo(("zero state", cache.shape), zeros)

    def state_store(self, out: Tensor, *rest: Any) -> Tensor:
        return out

    def kv_cache(self, *args: Any) -> None:
        """Without prefixes, `attention` reads only its own keys and values."""
