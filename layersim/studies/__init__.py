"""The questions that layersim answers: its public API."""
