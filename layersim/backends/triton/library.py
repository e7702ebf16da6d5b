from layersim.backends.base import Library

LIBRARY = Library("triton", ("triton",), "triton")
