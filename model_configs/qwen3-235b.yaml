name: qwen3-235b
description: Qwen3-235B-A22B, a transformer with 128 experts
hidden: 4096
layers: 94
vocab: 151936
tie_embeddings: false
norm:
  eps: 1.0e-6
blocks:
  attention:
    type: attention
    heads: 64
    kv_heads: 4
    head_dim: 128
    rotary_dim: 128
    rope_theta: 1.0e+6
    qk_norm: true
  moe:
    type: moe
    experts: 128
    top_k: 8
    width: 1536
pattern:
  - [attention, moe]
