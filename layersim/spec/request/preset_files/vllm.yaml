schema: 1
description: The kernels of vLLM 0.26 on Hopper
backends:
  embedding: compile
  norm: compile
  linear: torch
  linear_fp8: [deep_gemm, vllm]
  linear_int4: vllm
  linear_nvfp4: vllm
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
  moe: [vllm_cutlass, vllm]
  moe_int4: vllm
  moe_mxfp4: vllm
  moe_nvfp4: vllm
  moe_sum: vllm
  ssd: vllm
  kda: [vllm, fla]
  comba_inputs: compile
  comba: fla
  token_mix: compile
  dplr_inputs: compile
  dplr: fla
  relu2: compile
  route_sigmoid: [vllm, compile]
  moe_add: vllm
  step_inputs: vllm
  conv_decode: vllm
  gdn_decode: vllm
  kda_decode: [vllm, fla]
  ssd_decode: vllm
  attention_decode: vllm
  shared_gate: torch
  join: compile
  geglu: compile
  linear_fp32: vllm
  latent_down: vllm
  head_linear: torch
stand_ins:
  - {op: qk_norm, backend: vllm, real: "one kernel for the all-reduce and the norm, which vLLM runs up to 2,048 tokens"}
  - {op: moe, backend: vllm, dtype: fp8-tensor, real: "flashinfer's CUTLASS fused MoE, which vLLM runs for static scales"}
  - {op: moe, backend: vllm, dtype: fp8, ep: true, real: "flashinfer's CUTLASS fused MoE, which vLLM runs for block scales with EP"}
for_models:
  # Mamba2's scan writes its output in place, so only the state is stored.
  ssd:
    backends:
      state_store: torch
  # FA3 cannot let an image's tokens see each other, so vLLM does without it even on text alone.
  bidirectional_images:
    backends:
      attention: [vllm_triton, vllm]
      attention_decode: [vllm_triton, vllm]
    stand_ins:
      - {op: attention, backend: vllm, real: "vLLM's Triton attention, which it runs for a model with bidirectional images"}
