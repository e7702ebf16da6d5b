"""Our kernels for the ops of robot models."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import FP8_CARDS, at_most
from layersim.backends.triton.library import LIBRARY
from layersim.kernels.launch import WIDEST_ROW


@LIBRARY.backend("adaptive_norm", "layersim_adaptive_norm", limits=(at_most("dim", WIDEST_ROW),))
def adaptive_norm(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.adaptive_norm import adaptive_norm

    return adaptive_norm(*args)


@LIBRARY.backend("gelu", "layersim_activation")
def gelu(x: Tensor, gated: bool) -> Tensor:
    from layersim.kernels.activation import activation

    gate, up = x[None].chunk(2, dim=2) if gated else (x[None], None)
    return activation("gelu", gate, up)


@LIBRARY.backend("padded_norm", "layersim_adaptive_norm", limits=(at_most("dim", WIDEST_ROW),), generations=FP8_CARDS)
def padded_norm(*args: Any) -> Tensor:
    from layersim.kernels.adaptive_norm import adaptive_norm

    return adaptive_norm(*args)[1]


@LIBRARY.backend("padded_swiglu", "layersim_activation", generations=FP8_CARDS)
def padded_swiglu(*args: Any) -> None:
    from layersim.kernels.activation import activation

    activation("silu", *args)


@LIBRARY.backend("padded_gelu", "layersim_activation", generations=FP8_CARDS)
def padded_gelu(*args: Any) -> None:
    from layersim.kernels.activation import activation

    activation("gelu", *args)


@LIBRARY.backend("padded_quantize", "layersim_activation", generations=FP8_CARDS)
def padded_quantize(x: Tensor, scale: Tensor, out: Tensor) -> None:
    from layersim.kernels.activation import activation

    activation("none", x, None, scale, out)
