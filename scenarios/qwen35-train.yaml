description: A training step of 8,192 tokens for the Qwen3.5 sizes, by gdn backend

set:
  mode: train
  seqlens: 8192

grid:
  model: [qwen35-0.8b, qwen35-2b, qwen35-4b, qwen35-9b, qwen35-27b, qwen35-35b, qwen35-122b]
  tp: [1, 4]
  backends.gdn: [fla, flash_qla]
