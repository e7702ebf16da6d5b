"""The modes, and the calls and memory of one step, found by running the real blocks on meta tensors."""
