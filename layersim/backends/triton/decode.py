"""Our kernels for the few tokens of a decode step."""
