"""Our kernels for the memory-bound ops between a language model's GEMMs."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import FP8_CARDS, at_most, one_of
from layersim.backends.triton.library import LIBRARY
from layersim.kernels.launch import WIDEST_ROW
from layersim.ops.batch import Batch

CONV_WIDTHS = one_of("width", *range(2, 9))


def _trained_norm(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.backward.norm import norm

    return norm(*args)


def _trained_swiglu(gate_up: Tensor) -> Tensor:
    from layersim.kernels.backward.swiglu import Swiglu

    return Swiglu.apply(gate_up)


def _trained_gated_norm(*args: Any) -> Tensor:
    from layersim.kernels.backward.gated_norm import GatedNorm

    return GatedNorm.apply(*args)


@LIBRARY.backend("norm", "layersim_add_norm", limits=(at_most("hidden", WIDEST_ROW),), trains=_trained_norm)
def norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    from layersim.kernels.norm import add_norm

    return add_norm(x, residual, weight, eps, zero_centered, overwrite=True)


@LIBRARY.backend("swiglu", "layersim_swiglu", trains=_trained_swiglu)
def swiglu(gate_up: Tensor) -> Tensor:
    from layersim.kernels.swiglu import swiglu

    return swiglu(gate_up)


@LIBRARY.backend("gated_norm", "layersim_gated_norm", limits=(at_most("dim", WIDEST_ROW),), trains=_trained_gated_norm)
def gated_norm(*args: Any) -> Tensor:
    from layersim.kernels.gated_norm import gated_norm

    return gated_norm(*args)


@LIBRARY.backend("moe_sum", "layersim_moe_sum")
def moe_sum(*args: Any) -> Tensor:
    from layersim.kernels.moe_sum import moe_sum

    return moe_sum(*args)


@LIBRARY.backend(
    "gdn_inputs",
    "layersim_gdn_inputs",
    limits=(at_most("key_dim", WIDEST_ROW), at_most("value_dim", WIDEST_ROW)),
)
def gdn_inputs(*args: Any) -> tuple[Tensor, ...]:
    from layersim.kernels.gdn_inputs import gdn_inputs

    return gdn_inputs(*args)


def conv_tiles(batch: Batch) -> Any:
    from layersim.kernels.conv import Tiles

    return batch.memo(
        Tiles, lambda: Tiles.of(batch.lengths, batch.slots.tolist(), batch.continues.tolist(), batch.device)
    )


@LIBRARY.backend("conv", "layersim_conv", limits=(CONV_WIDTHS,))
def conv(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    from layersim.kernels.conv import conv

    return conv(x, weight, cache, conv_tiles(batch))


@LIBRARY.backend("norm_fp8", "layersim_add_norm", limits=(at_most("hidden", WIDEST_ROW),), generations=FP8_CARDS)
def norm_fp8(*args: Any) -> tuple[Tensor | None, ...]:
    from layersim.kernels.norm import add_norm_fp8

    return add_norm_fp8(*args)


@LIBRARY.backend("swiglu_fp8", "layersim_swiglu_fp8", limits=(at_most("width", WIDEST_ROW),), generations=FP8_CARDS)
def swiglu_fp8(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.swiglu_fp8 import swiglu_fp8

    return swiglu_fp8(*args)
