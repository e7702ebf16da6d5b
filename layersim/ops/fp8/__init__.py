"""The ops that make and multiply FP8 values."""
