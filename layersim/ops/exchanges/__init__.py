"""The collectives of expert ranks and of context parallelism, whose results other ranks compute."""
