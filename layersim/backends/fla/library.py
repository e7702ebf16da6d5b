from layersim.backends.base import Library

LIBRARY = Library("fla", ("fla-core",), "fla")
