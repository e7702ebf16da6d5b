"""Layers and whole models. All their arithmetic goes through ops; between ops there are only views."""
