"""Our own Triton kernels."""

from layersim.backends.triton import decode, experts, glue, robot
from layersim.backends.triton.library import LIBRARY

__all__ = ["LIBRARY", "decode", "experts", "glue", "robot"]
