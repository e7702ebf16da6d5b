"""Kernels for a training step: autograd functions with both their passes, and the optimizer."""
