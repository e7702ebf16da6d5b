"""Real ranks under torchrun: how they agree, communicate and are timed."""
