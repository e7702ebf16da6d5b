"""Warming, timing, profiling and checking, all in worker processes."""
