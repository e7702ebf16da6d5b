"""What the commands do under torchrun."""
