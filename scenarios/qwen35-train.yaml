description: A training step of 8,192 tokens for every Qwen3.5 size and TP split, by gdn backend

set:
  mode: train
  seqlens: 8192

grid:
  model: [qwen35-0.8b, qwen35-2b, qwen35-4b, qwen35-9b, qwen35-27b, qwen35-35b, qwen35-122b, qwen35-397b]
  tp: [1, 2, 4, 8]
  backends.gdn: [fla, flash_qla]
