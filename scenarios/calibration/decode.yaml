# What `layersim calibrate --mode decode` measures; prefill.yaml explains the keys. `seqlens` is each sequence's context,
# and `batches` repeats a workload. Other backends get steps of their own, because only a real step leaves the L2 cache
# as it is in the model. Attention alone depends on the context, so the contexts vary from one workload to the next.
models: [
  qwen35-0.8b, qwen35-2b, qwen35-35b, qwen35-4b, qwen35-122b, qwen35-9b, qwen35-397b, qwen35-27b,
  llama31-8b, qwen3-30b, qwen3-32b, llama31-70b,
]
tp: [8, 4, 2, 1]
preset: vllm
workloads:
  - {mode: decode, seqlens: 2048, batches: [32, 1]}
  - {mode: decode, seqlens: 4096, batches: [8]}
  - {mode: decode, seqlens: 1024, batches: [128, 512]}
  - {mode: decode, seqlens: 32768, batches: [4]}
  - {mode: decode, seqlens: 8192, batches: [64, 16]}
  - {mode: decode, seqlens: 128, batches: [256]}
  - {mode: decode, seqlens: 131072, batches: [2]}
  - {mode: decode, seqlens: 8192, draft: 2, batches: [1, 32], tp: [1, 4]}
  - {mode: decode, seqlens: 512, draft: 2, batches: [8, 128], tp: [1, 4]}
  - {mode: decode, seqlens: 32768, draft: 2, batches: [4], tp: [1, 4]}
  - {mode: decode, seqlens: 2048, draft: 1, batches: [1, 16, 128], tp: [1, 4],
     models: &drafting [qwen35-0.8b, qwen35-4b, qwen35-35b, qwen35-122b]}
  - {mode: decode, seqlens: 2048, draft: 3, batches: [1, 16, 128], tp: [1, 4], models: *drafting}
  - {mode: decode, seqlens: 32768, batches: [24], tp: [1, 4]}
  - {mode: decode, seqlens: 4096, batches: [96], tp: [1, 4]}
  # Short and very long contexts, for each kind of attention head.
  - {mode: decode, seqlens: 128, batches: [1, 8, 32], tp: [1, 4], models: &heads [qwen35-4b, qwen35-122b, llama31-8b]}
  - {mode: decode, seqlens: 131072, batches: [1, 8, 48], tp: [1, 4], models: *heads}
  - {mode: decode, seqlens: 16384, batches: [1, 128], tp: [1, 4], models: *heads}
  - {mode: decode, seqlens: 4096, kv_dtype: fp8, batches: [1, 8, 32, 256], tp: [1, 4],
     models: &fp8_kv [qwen35-2b, qwen35-4b, qwen35-122b, llama31-8b]}
  - {mode: decode, seqlens: 65536, kv_dtype: fp8, batches: [1, 16], tp: [1, 4], models: *fp8_kv}
  - {mode: decode, seqlens: 16384, kv_dtype: fp8, batches: [4, 64], tp: [1, 4], models: *fp8_kv}
  - {mode: decode, seqlens: 512, kv_dtype: fp8, batches: [2, 16, 128], tp: [1, 4], models: *fp8_kv}
  # Block FP8.
  - {mode: decode, seqlens: 8192, dtype: fp8, batches: [1, 32],
     models: &qwen [qwen35-0.8b, qwen35-2b, qwen35-35b, qwen35-4b, qwen35-122b, qwen35-9b, qwen35-397b, qwen35-27b]}
  - {mode: decode, seqlens: 256, dtype: fp8, batches: [128, 512], models: *qwen}
  - {mode: decode, seqlens: 1024, dtype: fp8, batches: [8], models: *qwen}
  # Other backends.
  - mode: decode
    seqlens: 8192
    batches: [1, 8, 32, 128, 512]
    models: &swapped [qwen35-4b, qwen35-122b]
    tp: [1, 4]
    backends: {gdn: fla, conv: fla, norm: vllm, swiglu: vllm, gated_norm: fla}
  - mode: decode
    seqlens: 8192
    batches: [1, 8, 32, 128, 512]
    models: *swapped
    tp: [1, 4]
    backends: {gdn: flashinfer, attention: flashinfer, conv: sgl_kernel, norm: triton, swiglu: triton, gated_norm: triton}
  - &small {mode: decode, seqlens: 2048, batches: [1, 32], models: [qwen35-122b], tp: [4], backends: {norm: fla, swiglu: fla, rotary: fla}}
  - {<<: *small, backends: {norm: liger, swiglu: liger, rotary: liger, shared_gate: compile, route: compile}}
  - {<<: *small, backends: {norm: sgl_kernel, swiglu: sgl_kernel, route: sgl_kernel}}
  - {<<: *small, backends: {swiglu: flashinfer, rotary: flashinfer, moe: triton}}
  - {mode: decode, seqlens: 1024, batches: [1, 16, 256], models: *swapped, tp: [4], backends: {attention: flashinfer}}
  - {mode: decode, seqlens: 8192, draft: 2, batches: [1, 8, 32], models: [qwen35-122b], tp: [4],
     backends: {gdn: flashinfer, attention: flashinfer}}
  - {mode: decode, seqlens: 4096, batches: [1, 8, 32, 128], models: [llama31-8b], tp: [1, 4], backends: {attention: flashinfer}}
  - {mode: decode, seqlens: 4096, batches: [1, 8, 32, 128], models: [llama31-8b], tp: [1, 4], backends: {attention: flash_attn}}
  # Tensor and row scales.
  - {mode: decode, seqlens: 1024, dtype: fp8-tensor, kv_dtype: fp8, batches: [1, 16, 64, 256], models: [llama31-70b]}
  - {mode: decode, seqlens: 8192, dtype: fp8-tensor, kv_dtype: fp8, batches: [4, 32], models: [llama31-70b]}
  - {mode: decode, seqlens: 4096, dtype: fp8-tensor, batches: [1, 8, 32, 128, 512], tp: [1, 4],
     models: &scaled [qwen35-9b, qwen35-122b]}
  - {mode: decode, seqlens: 4096, dtype: fp8-row, batches: [1, 8, 32, 128, 512], tp: [1, 4], models: *scaled}
  - {mode: decode, seqlens: 512, dtype: fp8-tensor, kv_dtype: fp8, batches: [2, 8, 128], models: [llama31-70b]}
  - {mode: decode, seqlens: 32768, dtype: fp8-tensor, kv_dtype: fp8, batches: [1, 16], models: [llama31-70b]}
  - {mode: decode, seqlens: 2048, dtype: fp8-tensor, batches: [1, 8, 32, 128, 512], tp: [1, 4], models: [llama31-8b, qwen3-32b]}
  - {mode: decode, seqlens: 2048, dtype: fp8-row, batches: [1, 8, 32, 128, 512], tp: [1, 4], models: [llama31-8b, qwen35-35b]}
  # Other mixers, experts spread over the ranks, and more models.
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128, 512], tp: [1, 4], models: [qwen35-9b+kda, mamba2-2.7b, qwen3-next-80b]}
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128, 512], tp: [4, 8], models: [nemotron-h-56b, qwen3-235b]}
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128], tp: [1], models: [qwen35-9b+kda], backends: {kda: fla}}
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128], tp: [1], models: [mamba2-2.7b], backends: {ssd: mamba_ssm}}
  - {mode: decode, seqlens: 2048, ep: true, batches: [1, 8, 32, 128, 512], tp: [4], models: [qwen35-122b]}
  - {mode: decode, seqlens: 2048, ep: true, dtype: fp8, batches: [1, 8, 32, 128, 512], tp: [8], models: [qwen35-397b]}
  - {mode: decode, seqlens: 2048, dtype: fp8, batches: [1, 32, 128], tp: [1, 4], models: [qwen3-32b, qwen3-30b]}
  - {mode: decode, seqlens: 1024, batches: [1024], tp: [1, 4], models: *heads}
  - {mode: decode, seqlens: 2048, preset: sglang, batches: [1, 8, 32, 128, 512], tp: [4],
     models: [qwen35-9b, qwen35-122b, llama31-8b]}
  - {mode: decode, seqlens: 2048, preset: sglang, ep: true, dtype: fp8, batches: [1, 8, 32, 128], tp: [8],
     models: [qwen35-397b]}
  # Biases, windows, sinks, sigmoid routers and MLA. The large models run only at the TP that they are served with.
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128], tp: [1, 4],
     models: &small_kinds [gemma3-27b, nemotron-3-nano, qwen25-7b, mixtral-8x7b]}
  - {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128], tp: [8],
     models: &large_kinds [gpt-oss-120b, kimi-linear-48b, deepseek-v3, glm-4.7, minimax-m2]}
  - {mode: decode, seqlens: 4096, batches: [1, 8, 32, 128], tp: [1], models: [gpt-oss-120b, kimi-linear-48b]}
  - {mode: decode, seqlens: 4096, batches: [1, 8, 32, 128], tp: [2, 8], models: [nemotron-3-nano, mixtral-8x7b]}
  - {mode: decode, seqlens: 4096, batches: [1, 8, 32, 128], tp: [4], models: [glm-4.7]}
  - {mode: decode, seqlens: 32768, batches: [3], tp: [1, 4], models: *small_kinds}
  - {mode: decode, seqlens: 512, batches: [256], tp: [1], models: *small_kinds}
  - &gemma {mode: decode, seqlens: 2048, batches: [1, 8, 32, 128], tp: [1, 4], models: [gemma3-27b], backends: {attention: vllm_triton}}
  - {<<: *gemma, seqlens: 32768, batches: [1, 4, 16], tp: [4]}
  - {<<: *gemma, seqlens: 8192, batches: [8, 64]}
  - {<<: *gemma, seqlens: 512, batches: [2, 16, 256]}
  - {<<: *gemma, seqlens: 4096, batches: [1, 32], models: [attention-4096-256-norm], tp: [1]}
  # FA3's windows, which a text-only Gemma 3 and other families run.
  - &windowed {<<: *gemma, backends: {attention: vllm}}
  - {<<: *windowed, seqlens: 32768, batches: [3]}
  - {<<: *windowed, seqlens: 32768, batches: [1, 4, 16], tp: [4, 8]}
  - {<<: *windowed, seqlens: 8192, batches: [8, 64], tp: [4, 8]}
  - {<<: *windowed, seqlens: 512, batches: [2, 16, 128], tp: [4, 8]}
  - {<<: *windowed, seqlens: 512, batches: [256], tp: [1]}
  - {<<: *windowed, seqlens: 512, batches: [512], tp: [4]}
  - {mode: decode, seqlens: 32768, batches: [3], tp: [8], models: [glm-4.7, minimax-m2]}
  - {mode: decode, seqlens: 32768, batches: [1, 4, 16], tp: [4, 8],
     models: &cached [gemma3-27b, gpt-oss-120b, deepseek-v3, kimi-linear-48b]}
  - {mode: decode, seqlens: 8192, batches: [8, 64], tp: [4, 8], models: *cached}
  - {mode: decode, seqlens: 512, batches: [2, 16, 128], tp: [4, 8], models: *cached}
  - {mode: decode, seqlens: 512, batches: [512], tp: [4], models: *small_kinds}
  - {mode: decode, seqlens: 512, batches: [512], tp: [8], models: *large_kinds}
  - {mode: decode, seqlens: 4096, draft: 1, batches: [1, 16, 64], tp: [8], models: [deepseek-v3, glm-4.7]}
  - {mode: decode, seqlens: 4096, dtype: fp8, batches: [1, 8, 32, 128], tp: [8], models: [deepseek-v3]}
  - {mode: decode, seqlens: 4096, dtype: fp8, batches: [1, 8, 32, 128], tp: [4], models: [minimax-m2]}
  - {mode: decode, seqlens: 4096, kv_dtype: fp8, batches: [1, 16, 128], tp: [4], models: [gemma3-27b, gpt-oss-120b]}
  # A general grid of shapes, as in prefill.yaml.
  - mode: decode
    seqlens: 4096
    batches: [1, 32]
    tp: [1]
    models: &shapes [
      mlp-512, mlp-1024, mlp-2048, mlp-4096, mlp-8192, mlp-16384, attention-2048-64, attention-4096-128,
      attention-4096-128-norm, attention-4096-256-norm, moe-2048-8, moe-4096-8, moe-8192-8, moe-2048-32, moe-4096-32,
      moe-2048-64, moe-4096-64, moe-2048-128, moe-4096-128, moe-8192-128, moe-2048-256, moe-4096-256, moe-8192-256,
    ]
  - {mode: decode, seqlens: 32768, batches: [4], tp: [1], models: *shapes}
  - {mode: decode, seqlens: 512, batches: [8, 128, 512], tp: [1], models: *shapes}
  # 4-bit weights. `+awq` adds zero points, and `+g32` has groups of 32, which take Marlin in place of Machete.
  - {mode: decode, seqlens: 2048, dtype: mxfp4, batches: [1, 8, 32, 128], tp: [1, 8], models: [gpt-oss-120b]}
  - {mode: decode, seqlens: 512, dtype: mxfp4, batches: [4, 64, 512], tp: [2, 4], models: [gpt-oss-120b]}
  - {mode: decode, seqlens: 512, dtype: int4, batches: [1, 16, 128], tp: [1],
     models: [qwen35-35b, qwen3-32b, qwen25-7b, qwen3-30b+awq, qwen3-32b+awq, qwen25-7b+awq, qwen35-35b+g32, qwen35-35b+awq32]}
  - {mode: decode, seqlens: 512, dtype: nvfp4, batches: [1, 8, 32, 128], tp: [1], models: [qwen35-35b, qwen35-27b]}
  - {mode: decode, seqlens: 512, dtype: int4, batches: [4, 64], tp: [4], models: [qwen35-122b, llama31-70b, llama31-70b+awq]}
  - {mode: decode, seqlens: 512, dtype: nvfp4, batches: [1, 16, 128], tp: [4], models: [qwen35-397b, qwen3-235b]}
  # Other routings, and drafts with the other mixers.
  - {mode: decode, seqlens: 2048, values: true, batches: [1, 8, 32, 128, 512], tp: [4], models: [qwen35-35b, qwen35-122b]}
  - {mode: decode, seqlens: 2048, draft: 2, batches: [1, 8, 32, 128], tp: [1], models: [qwen35-9b+kda, qwen35-9b+ssd]}
  # Expert ranks, each of which is a replica at TP 1.
  - {mode: decode, seqlens: 4096, expert_ranks: 8, batches: [2, 8, 48, 128], tp: [1], models: [qwen35-397b]}
  - {mode: decode, seqlens: 4096, expert_ranks: 8, all2all: deepep, batches: [2, 16, 128], tp: [1], models: [qwen35-397b]}
  - {mode: decode, seqlens: 4096, expert_ranks: 8, dtype: fp8, batches: [2, 16, 128], tp: [1],
     models: &spread [qwen35-397b, deepseek-v3]}
  - {mode: decode, seqlens: 4096, expert_ranks: 16, all2all: deepep, dtype: fp8, batches: [2, 16, 128], tp: [1],
     models: *spread}
  # layersim's kernels. Those for projections take other paths for 1, for up to 16 and for more tokens.
  - &own
    mode: decode
    seqlens: 2048
    batches: [1, 32, 4, 16, 64]
    models: [qwen35-122b, qwen35-35b, qwen35-397b]
    tp: [4, 8]
    backends: {<<: &own_dense {conv+gdn+gated_norm: triton, linear+swiglu: triton, linear: triton, attention: triton,
        norm: triton, rotary: triton, kv_cache: triton},
      linear+route: triton, linear+shared_gate: triton, moe: triton_decode, moe_add: triton}
  - {<<: *own, models: [qwen35-9b], tp: [1, 4], backends: *own_dense}
  - <<: *own
    seqlens: 8192
    batches: [1, 32, 8, 128, 256]
    backends: {<<: &own_apart {linear: triton, attention: triton, swiglu: triton, conv+gdn+gated_norm: triton},
      route: triton_decode, moe: triton_decode, moe_add: triton}
  - {<<: *own, seqlens: 8192, batches: [1, 32, 8, 128, 256], models: [qwen35-9b], tp: [1, 4], backends: *own_apart}
  - {<<: *own, seqlens: 32768, batches: [2, 24], models: [qwen35-122b, qwen35-9b], tp: [1, 4], backends: {attention: triton}}
  - {<<: *own, seqlens: 256, batches: [2, 48], models: [qwen35-122b, qwen35-9b], tp: [1, 4], backends: {attention: triton}}
  - <<: *own
    batches: [1, 8, 32, 128]
    models: [llama31-8b, qwen3-30b]
    tp: [1]
    backends: {linear: triton, attention: triton, rotary: triton, kv_cache: triton}
  - {<<: *own, batches: [1, 8, 32, 128], models: [qwen3-30b, qwen35-35b], tp: [1], backends: {moe: triton_decode, route: triton_decode}}
  - {<<: *own, batches: [1, 8, 32], models: [llama31-8b, qwen3-32b], tp: [1, 4],
     backends: {linear+swiglu: triton, linear: triton, norm: triton}}
