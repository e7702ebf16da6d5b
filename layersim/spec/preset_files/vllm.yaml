schema: 1
description: The kernels of a vLLM prefill on Hopper
backends:
  embedding: compile
  norm: compile
  linear: torch
  linear_fp8: [deep_gemm, vllm]
  quantize: vllm
  conv: vllm
  gdn_inputs: vllm
  state_load: vllm
  gdn: flashinfer
  state_store: vllm
  gated_norm: compile
  rotary: [vllm, compile]
  kv_cache: vllm
  attention: vllm
  attention_gate: compile
  swiglu: compile
  route: vllm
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
