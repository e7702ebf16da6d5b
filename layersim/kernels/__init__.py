"""Our own Triton kernels, one to a file. Only the files import Triton, so the package can be found without it.

Widths and strides are compile-time constants: they are fixed for a model, and Triton uses 16-byte accesses only where
it can prove the alignment. Token counts are not specialised on, so that a new length compiles nothing.
"""
