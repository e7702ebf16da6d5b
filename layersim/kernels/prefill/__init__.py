"""Kernels for the many tokens of a prefill step, most of which fuse several ops."""
