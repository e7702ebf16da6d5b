"""Defines the modes, and finds a step's calls and memory by running the real blocks on meta tensors."""
