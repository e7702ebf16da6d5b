# What `layersim calibrate` measures. A point is a model, a TP and a workload; one that would add no new op shape to
# the store is left out. Workloads are in order of use, so that a time budget cuts the least useful.
models: [qwen35-0.8b, qwen35-2b, qwen35-35b, qwen35-4b, qwen35-122b, qwen35-9b, qwen35-397b, qwen35-27b]
tp: [8, 4, 2, 1]
preset: vllm

# Each point runs the preset. `others` says which other backends are timed beside it: those of every op, or only
# those of conv, gdn and attention, whose time depends on the lengths. `values` adds the other gates and routings
# for the backends that are sensitive to them. `rested` adds a step at the card's full clock.
workloads:
  - {seqlens: 8192, others: all, values: true, rested: true}
  - {seqlens: 32768, others: mixers, values: true}
  - {seqlens: 2048, others: all, values: true}
  - {seqlens: 16x1024, others: all, values: true, rested: true}
  - {seqlens: 128, others: all, values: true}
  - {seqlens: 65536, others: all, values: true}
  - {seqlens: 2900+800+300+96, others: mixers, values: true}
  - {seqlens: 32768, chunk: 8192, others: mixers}
  - {seqlens: 512, others: all, values: true}
  - {seqlens: 8x1024, others: mixers}
  - {seqlens: 24000+6000+2000+768, others: mixers, values: true}
  - {seqlens: 4x256, others: mixers}

# The gdn reference launches several kernels for every 64 tokens, so it is slow to profile.
most_tokens:
  gdn: {torch: 4096}
