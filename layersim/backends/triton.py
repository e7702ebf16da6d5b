"""Our own Triton kernels. They have not yet run on a GPU, so each must match its reference before it is timed."""

from typing import Any

from torch import Tensor

from layersim.backends.base import Library, at_most, one_of
from layersim.kernels.launch import WIDEST_ROW
from layersim.ops.batch import Batch

LIBRARY = Library("triton", ("triton",), "triton")


@LIBRARY.backend("norm", "layersim_add_norm", limits=(at_most("hidden", WIDEST_ROW),), check_first=True)
def norm(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.norm import add_norm

    return add_norm(*args)


@LIBRARY.backend("swiglu", "layersim_swiglu", check_first=True)
def swiglu(gate_up: Tensor) -> Tensor:
    from layersim.kernels.swiglu import swiglu

    return swiglu(gate_up)


@LIBRARY.backend("gated_norm", "layersim_gated_norm", limits=(at_most("dim", WIDEST_ROW),), check_first=True)
def gated_norm(*args: Any) -> Tensor:
    from layersim.kernels.gated_norm import gated_norm

    return gated_norm(*args)


@LIBRARY.backend("moe_sum", "layersim_moe_sum", check_first=True)
def moe_sum(*args: Any) -> Tensor:
    from layersim.kernels.moe_sum import moe_sum

    return moe_sum(*args)


@LIBRARY.backend(
    "gdn_inputs",
    "layersim_gdn_inputs",
    limits=(at_most("key_dim", WIDEST_ROW), at_most("value_dim", WIDEST_ROW)),
    check_first=True,
)
def gdn_inputs(*args: Any) -> tuple[Tensor, ...]:
    from layersim.kernels.gdn_inputs import gdn_inputs

    return gdn_inputs(*args)


@LIBRARY.backend("conv", "layersim_conv", limits=(one_of("width", *range(2, 9)),), check_first=True)
def conv(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    from layersim.kernels.conv import Tiles, conv

    tiles = batch.memo(Tiles, lambda: Tiles.of(batch.lengths, batch.slots.tolist(), batch.continues.tolist(), x.device))
    return conv(x, weight, cache, tiles)
