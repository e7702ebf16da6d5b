description: Linear mixers beside flash attention, forward and backward, on the grid of fla's benchmark
notes:
  - The scans also take an initial state and give a final one, and kda's time includes making its gates
env: {FLA_USE_TMA: 1}

set:
  pass: forward+backward
  gates: decaying
x: seqlens

# comba and kda normalise q and k inside the op, and with l2_norm so does gdn.
grid:
  seqlens: [256, 512, 1k, 2k, 4k, 8k, 16k, 32k, 64k]
  mixer:
    - label: gdn
      op: gdn
      backend: fla
      dims: {<<: &heads {key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128}, l2_norm: true}
    - {label: comba, op: comba, backend: fla, dims: *heads}
    - {label: kda, op: kda, backend: fla, dims: *heads}
    - {label: dplr, op: dplr, backend: fla, dims: {heads: 16, key_dim: 128, value_dim: 128, bounded: false}}
    - label: attention
      op: open_attention
      backend: flash_attn
      dims: &attention {batch: 1, heads: 16, kv_heads: 16, head_dim: 128, masked: false, causal: false}
    - {label: causal attention, op: open_attention, backend: flash_attn, dims: {<<: *attention, causal: true}}
