name: qwen3-30b
description: Qwen3-30B-A3B, a transformer with 128 experts
hidden: 2048
layers: 48
vocab: 151936
tie_embeddings: false
norm:
  eps: 1.0e-6
blocks:
  attention:
    type: attention
    heads: 32
    kv_heads: 4
    head_dim: 128
    rotary_dim: 128
    rope_theta: 1.0e+6
    qk_norm: true
  moe:
    type: moe
    experts: 128
    top_k: 8
    width: 768
pattern:
  - [attention, moe]
