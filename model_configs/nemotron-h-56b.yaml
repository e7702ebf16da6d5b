name: nemotron-h-56b
description: Nemotron-H-56B, a dense SSD hybrid
hidden: 8192
layers: 118
vocab: 131072
tie_embeddings: false
norm:
  eps: 1.0e-5
blocks:
  ssd:
    type: ssd
    heads: 256
    head_dim: 64
    groups: 8
    state_dim: 256
    conv_width: 4
    chunk_size: 128
  attention:
    type: attention
    heads: 64
    kv_heads: 8
    head_dim: 128
    rotary_dim: 0
  mlp:
    type: relu2_mlp
    width: 32768
# A layer is one block. The last row has no attention, so every layer is listed.
pattern: [
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [attention], [mlp], [ssd], [mlp],
  [ssd], [mlp], [ssd], [mlp], [ssd], [mlp], [ssd], [mlp],
]
