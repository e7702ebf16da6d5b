from layersim.backends.base import Library

LIBRARY = Library("vllm", ("vllm",), "vllm")
