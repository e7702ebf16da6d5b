"""Our own Triton kernels."""

from layersim.backends.triton import decode, experts, glue, prefill, robot, training
from layersim.backends.triton.library import LIBRARY

__all__ = ["LIBRARY", "decode", "experts", "glue", "prefill", "robot", "training"]
