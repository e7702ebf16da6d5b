name: qwen3-32b
description: Qwen3-32B, a dense transformer
hidden: 5120
layers: 64
vocab: 151936
tie_embeddings: false
norm:
  eps: 1.0e-6
blocks:
  attention:
    type: attention
    heads: 64
    kv_heads: 8
    head_dim: 128
    rotary_dim: 128
    rope_theta: 1.0e+6
    qk_norm: true
  mlp:
    type: mlp
    width: 25600
pattern:
  - [attention, mlp]
