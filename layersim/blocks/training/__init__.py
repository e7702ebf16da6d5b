"""What a model needs for training: the loss, the optimizer, and ops without caches."""
