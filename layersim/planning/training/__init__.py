"""The calls and the memory of a training step, derived from its forward pass."""
