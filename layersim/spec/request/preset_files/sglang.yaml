schema: 1
description: The kernels of SGLang 0.5.16 on Hopper, as read from its source
engine: sglang
backends:
  embedding: sglang
  # sgl_kernel hands its norms to flashinfer.
  norm: [flashinfer, torch]
  linear: torch
  linear_fp8: [sgl_kernel, deep_gemm, torch]
  linear_int4: vllm
  linear_nvfp4: vllm
  quantize: [sgl_kernel, vllm]
  conv: sglang
  gdn_inputs: sglang
  state_load: torch
  gdn: sglang
  state_store: torch
  gated_norm: sglang
  rotary: [sglang, sgl_kernel]
  kv_cache: vllm
  # Both engines build the same FlashAttention 3.
  attention: vllm
  attention_gate: sglang
  swiglu: [sglang, torch]
  route: sglang
  moe: [sglang, vllm]
  moe_sum: [sgl_kernel, torch]
  ssd: vllm
  group_squares: torch
  group_norm: vllm
  kda: fla
  gated_norm(sigmoid): fla
  comba_inputs: compile
  comba: fla
  token_mix: compile
  dplr_inputs: compile
  dplr: fla
  dplr_norm: compile
  relu2: [sglang, torch]
  route_sigmoid: [vllm, compile]
  moe_add: [vllm, compile]
  step_inputs: vllm
  conv_decode: vllm
  gdn_decode: vllm
  kda_decode: [vllm, fla]
  ssd_decode: vllm
  attention_decode: vllm
  shared_gate: torch
  join: compile
  geglu: compile
  sandwich_norm: compile
  scaled_norm: compile
  qk_squares: compile
  qk_norm: compile
  latent_norm: compile
  latent_rotary: compile
  latent_down: vllm
  head_linear: torch
stand_ins:
  - {op: state_load, backend: torch, real: "SGLang's scan reading the cache in place"}
  - {op: state_store, backend: torch, real: "SGLang's scan writing the cache in place"}
  - {op: kv_cache, backend: vllm, real: "SGLang's store_kvcache, which needs separate caches for keys and values"}
  - {op: quantize, backend: vllm, real: "SGLang's Triton quantiser for static scales"}
  - {op: linear_fp8, backend: torch, real: "sgl_kernel's CUTLASS GEMM, with the tensor's scale repeated for each row"}
  - {op: linear_int4, backend: vllm, real: "SGLang's own kernels for int4"}
  - {op: linear_nvfp4, backend: vllm, real: "SGLang's own kernels for nvfp4"}
  - {op: moe, backend: vllm, real: "SGLang's copy of that kernel, which has other tiles"}
  - {op: ssd, backend: vllm, real: "SGLang's copy of those kernels"}
  - {op: kda, backend: fla, real: "SGLang's copy of those kernels"}
  - {op: route_sigmoid, backend: compile, real: "the fused router that SGLang runs"}
  - {op: route_sigmoid, backend: vllm, real: "the fused router that SGLang runs"}
  - {op: geglu, backend: compile, real: "SGLang's gelu_tanh_and_mul"}
  - {op: sandwich_norm, backend: compile, real: "SGLang's separate norms"}
  - {op: qk_norm, backend: compile, real: "SGLang's own kernels for that norm"}
  - {op: latent_norm, backend: compile, real: "SGLang's own norm"}
  - {op: latent_rotary, backend: compile, real: "SGLang's own rotation"}
  - {op: mla, backend: vllm, real: "SGLang's own calls of FlashAttention 3"}
  - {op: moe_add, backend: vllm, real: "sgl_kernel's moe_sum_reduce and an addition"}
  - {op: moe_add, backend: compile, real: "sgl_kernel's moe_sum_reduce and an addition"}
  - {op: step_inputs, backend: vllm, real: "the copies with which SGLang prepares a step"}
  - {op: conv_decode, backend: vllm, real: "SGLang's copy of that kernel"}
  - {op: gdn_decode, backend: vllm, real: "SGLang's copy of that kernel"}
