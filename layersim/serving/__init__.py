"""Turns a stream of requests into steps, as vLLM does. No command uses it yet."""
