from functools import partial

from layersim.backends.base import Library

LIBRARY = Library("triton", ("triton",), "triton")
unverified = partial(LIBRARY.backend, check_first=True)
"""Registers a kernel that `verify` has not yet passed on a GPU, so it must match its reference before it is timed."""
