"""Models, requests and results as plain data. Nothing here imports torch."""
