"""What the libraries' FlashAttention kernels refuse, and cuDNN's too for the size of a head."""

from layersim.backends.base import at_most, multiple_of
from layersim.spec.calls import Shape

FUSED_HEADS = at_most("head_dim", 256), multiple_of("head_dim", 8)


def no_mask(shape: Shape) -> str | None:
    return "it takes no mask" if shape["masked"] else None
