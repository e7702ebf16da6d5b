schema: 1
description: The vllm preset with sgl_kernel wherever it has the op. Not checked against an SGLang server
engine: sglang
backends:
  embedding: compile
  norm: sgl_kernel
  linear: torch
  linear_fp8: [sgl_kernel, deep_gemm, torch]
  quantize: [sgl_kernel, vllm]
  conv: sgl_kernel
  gdn_inputs: vllm
  state_load: vllm
  gdn: flashinfer
  state_store: vllm
  gated_norm: compile
  rotary: sgl_kernel
  kv_cache: vllm
  attention: vllm
  attention_gate: compile
  swiglu: [sgl_kernel, vllm]
  route: sgl_kernel
  moe: vllm
  moe_sum: vllm
  conv_bias: vllm
  ssd: vllm
  kda: fla
  comba_inputs: compile
  comba: fla
  token_mix: compile
  dplr_inputs: compile
  dplr: fla
  gdn_l2: fla
  relu2: compile
  route_sigmoid: compile
  moe_add: compile
