"""Running and timing a training step."""
