name: gemma3-27b
description: Gemma 3 27B, with a sliding window in five of every six layers
hidden: 5376
layers: 62
vocab: 262208
tie_embeddings: true
embedding_scale: 73.32121111929344
bidirectional_images: true
norm:
  zero_centered: true
  sandwich: true
blocks:
  window_attention:
    type: attention
    heads: 32
    kv_heads: 16
    head_dim: 128
    rotary_dim: 128
    qk_norm: true
    window: 1024
    scale: 0.07715167498104596
  attention:
    type: attention
    heads: 32
    kv_heads: 16
    head_dim: 128
    rotary_dim: 128
    rope_theta: 1000000.0
    rope_scaling:
      type: linear
      factor: 8.0
    qk_norm: true
    scale: 0.07715167498104596
  mlp:
    type: geglu_mlp
    width: 21504
pattern:
  - [window_attention, mlp]
  - [window_attention, mlp]
  - [window_attention, mlp]
  - [window_attention, mlp]
  - [window_attention, mlp]
  - [attention, mlp]
