description: Mamba2's scan against fla's simple GLA, forward, on the grid of fla's benchmark
notes:
  - fla's time includes turning SSD's inputs into simple GLA's and adding the skip, which mamba_ssm's kernels do inside
  - tiles are tuned on one sequence, where near ties can move the time at 16k by a quarter (docs/reference/benchmarks.md)

set:
  op: ssd
  batch: 16
  dims: {heads: 8, head_dim: 128, groups: 8, state_dim: 128, chunk_size: 64}

grid:
  seqlens: [64, 128, 256, 512, 1k, 2k, 4k, 8k, 16k]
  backend: [mamba_ssm, fla]
