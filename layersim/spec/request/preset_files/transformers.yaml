schema: 1
description: An eager bf16 training step of transformers, with SDPA, its grouped experts and fla's gated delta rule
separate_projections: true
engine: pytorch
backends:
  norm: transformers
  row_conv: transformers
  gdn: [fla, torch]
  gated_norm: transformers
  gated_norm(sigmoid): torch
  group_norm: torch
  group_squares: torch
  dplr_norm: torch
  rotary: transformers
  attention: transformers
  moe: transformers
  loss: torch
  ssd: [mamba_ssm, torch]
  kda: [fla, torch]
  comba: [fla, torch]
  dplr: [fla, torch]
