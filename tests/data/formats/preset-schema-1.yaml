schema: 1
description: The fastest backends for qwen35-122b at TP 4, 1 sequence of 8,192 tokens,
  estimated on NVIDIA H200
backends:
  embedding: compile
  norm: flashinfer
  linear: torch
  conv: vllm
  gdn_inputs: vllm
  state_load: torch
  gdn: flash_qla
  state_store: torch
  gated_norm: compile
  swiglu: compile
  route: sgl_kernel
  moe: vllm
  moe_sum: vllm
  rotary: vllm
  kv_cache: vllm
  attention: flash_attn
  attention_gate: compile
  last_tokens: torch
