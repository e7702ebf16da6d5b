"""The options of one step: its workload, parallelism, preset and training options."""
