"""Running and timing the layers of one step."""
