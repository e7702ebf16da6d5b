schema: 1
description: The default for training. fla's scans, conv and loss, cuDNN's attention and compiled glue
backends:
  linear_fp8_dynamic: compile
  norm: compile
  conv: fla
  gdn_inputs: compile
  gdn: fla
  gated_norm: fla
  rotary: compile
  attention: [sdpa_cudnn, torch]
  attention_gate: compile
  swiglu: compile
  route: compile
  moe_sum: compile
  loss: [fla, liger]
  ssd: mamba_ssm
  group_norm: compile
  group_squares: compile
  kda: fla
  comba_inputs: compile
  comba: fla
  token_mix: compile
  dplr_inputs: compile
  dplr: fla
  dplr_norm: compile
  relu2: compile
  gelu: compile
  geglu: compile
  route_sigmoid: [compile, torch]
