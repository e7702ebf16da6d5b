description: The gated delta rule's backward pass alone, on 8 seeded random sequences

# Every call has an initial state, and a gradient for the final one.
set:
  op: gdn
  pass: backward
  dims: {key_dim: 128, value_dim: 128}
  gates: mixed
  split: 8

grid:
  heads:
    - {label: 32 heads, dims: {key_heads: 32, value_heads: 32}}
    - {label: 48 heads, dims: {key_heads: 48, value_heads: 48}}
    - {label: 64 heads, dims: {key_heads: 64, value_heads: 64}}
  seqlens: [16k, 32k, 64k, 128k, 256k]
  backend: [flash_qla, fla]
