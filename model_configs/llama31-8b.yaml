name: llama31-8b
description: Llama 3.1 8B, a dense transformer
hidden: 4096
layers: 32
vocab: 128256
tie_embeddings: false
norm:
  eps: 1.0e-5
blocks:
  attention:
    type: attention
    heads: 32
    kv_heads: 8
    head_dim: 128
    rotary_dim: 128
    rope_theta: 5.0e+5
    rope_scaling: {type: llama3, factor: 8, original_max_position_embeddings: 8192}
  mlp:
    type: mlp
    width: 14336
pattern:
  - [attention, mlp]
