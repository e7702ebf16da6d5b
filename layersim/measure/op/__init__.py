"""Checking and timing one op alone."""
