name: llama31-70b
description: Llama 3.1 70B, a dense transformer
hidden: 8192
layers: 80
vocab: 128256
tie_embeddings: false
norm:
  eps: 1.0e-5
blocks:
  attention:
    type: attention
    heads: 64
    kv_heads: 8
    head_dim: 128
    rotary_dim: 128
    rope_theta: 5.0e+5
    rope_scaling: {type: llama3, factor: 8, original_max_position_embeddings: 8192}
  mlp:
    type: mlp
    width: 28672
pattern:
  - [attention, mlp]
