"""The layers of a robot model."""
