"""Read, attribute and export the traces that `torch.profiler` writes. Nothing here needs torch."""
