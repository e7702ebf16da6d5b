name: mamba2-2.7b
description: Mamba2-2.7B, SSD layers alone
hidden: 2560
layers: 64
vocab: 50288  # 50,277, padded to a multiple of 16
tie_embeddings: true
norm:
  eps: 1.0e-5
blocks:
  ssd:
    type: ssd
    heads: 80
    head_dim: 64
    groups: 1
    state_dim: 128
    conv_width: 4
    chunk_size: 256
    state_dtype: bf16
pattern:
  - [ssd]
