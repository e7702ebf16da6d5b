description: The gated delta rule's forward pass, on the grid of FlashQLA's published table
notes:
  - FlashQLA's own benchmark includes the gaps between a graph's kernels; these times are the kernels alone
  - flashinfer's time includes the exp that turns the log gates into the linear ones that it takes

# Every call takes an initial state and returns the final one, and q and k arrive L2-normalised.
set:
  op: gdn
  dims: {key_dim: 128, value_dim: 128}
  gates: mixed  # logsigmoid(randn) / 16, and zero for a quarter of the heads
  graphs: true

grid:
  heads:
    - {label: 2/8 (397B/122B TP8), dims: {key_heads: 2, value_heads: 8}}
    - {label: 4/16 (397B/122B TP4), dims: {key_heads: 4, value_heads: 16}}
    - {label: 8/32 (397B/122B TP2), dims: {key_heads: 8, value_heads: 32}}
    - {label: 16/64 (397B/122B TP1), dims: {key_heads: 16, value_heads: 64}}
    - {label: 16/32 (35B/9B/4B TP1), dims: {key_heads: 16, value_heads: 32}}
    - {label: 8/24 (27B TP2), dims: {key_heads: 8, value_heads: 24}}
    - {label: 16/48 (27B TP1), dims: {key_heads: 16, value_heads: 48}}
    - {label: 16/16 (2B/0.8B TP1), dims: {key_heads: 16, value_heads: 16}}
    - {label: 32/32 (no Qwen3.5 model), dims: {key_heads: 32, value_heads: 32}}
  seqlens: [
    1x32768, 1x16384, 1x8192, 1x4096, 1x2048,
    28672+4096, 24576+8192, 16384+16384, 8192+24576, 4096+28672,
    12288+4096, 6144+2048, 4096+4096, 2048+6144, 1024+7168,
    8192x4, 4096x8, 2048x4, 1024x8,
  ]
  backend: [flash_qla, flashinfer, fla]
