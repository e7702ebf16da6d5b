"""Kernels for the few tokens of a decode step, in which the time goes to reading weights and to launches."""
