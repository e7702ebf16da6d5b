name: qwen3-8b
hidden: 4096
layers: 36
vocab: 151936
blocks:
  attention: {type: attention, heads: 32, kv_heads: 8, head_dim: 128, rotary_dim: 128, qk_norm: true}
  mlp: {type: mlp, width: 12288}
pattern:
  - [attention, mlp]
