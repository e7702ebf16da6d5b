"""flash-linear-attention's Triton kernels."""

from layersim.backends.fla import glue, scans
from layersim.backends.fla.library import LIBRARY

__all__ = ["LIBRARY", "glue", "scans"]
