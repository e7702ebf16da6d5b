# What `layersim calibrate` measures. A point is a model, a TP and a workload; one that would add no new op shape to
# the store is left out. Workloads are in order of use, so that a time budget cuts the least useful.
models: [
  qwen35-0.8b, qwen35-2b, qwen35-35b, qwen35-4b, qwen35-122b, qwen35-9b, qwen35-397b, qwen35-27b,
  groot-n1.6, pi0.5, lingbot-vla, groot-n1.5, groot-n1.7, pi0,
]
tp: [8, 4, 2, 1]
preset: vllm

# Each point runs the preset. `others` says which other backends are timed beside it: those of every op, of the FP8
# ops, or of conv, the scans and attention, whose time depends on the lengths. `values` adds the other gates and
# routings for the backends that are sensitive to them. `rested` adds a step at the card's full clock. `long_run`
# profiles for two seconds, which shows how often the clock dips. `models` replaces the list above, and `tp` narrows
# it. A workload without `seqlens` is one call of each robot model.
workloads:
  - {seqlens: 8192, others: all, values: true, rested: true}
  - {seqlens: 32768, others: mixers, values: true}
  - {seqlens: 8192, dtype: fp8-row, others: fp8, values: true, rested: true}
  - {seqlens: 8192, dtype: fp8, tp: [1, 4], others: fp8, values: true}
  - {dtype: bf16, others: all}
  - {dtype: fp8-tensor, others: fp8}
  - {seqlens: 8192, dtype: fp8-tensor, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 2048, others: all, values: true}
  - {seqlens: 16x1024, others: all, values: true, rested: true}
  - {seqlens: 128, others: all, values: true}
  - {seqlens: 65536, others: all, values: true}
  - {seqlens: 2900+800+300+96, others: mixers, values: true}
  - {seqlens: 32768, chunk: 8192, others: mixers}
  - {seqlens: 512, others: all, values: true}
  - {seqlens: 8x1024, others: mixers}
  - {seqlens: 24000+6000+2000+768, others: mixers, values: true}
  - {seqlens: 4x256, others: mixers}
  - {seqlens: 32768, dtype: fp8-row, models: &few [qwen35-2b, qwen35-27b, qwen35-122b], tp: [1, 4], others: fp8}
  - {seqlens: 32768, dtype: fp8, models: *few, tp: [1, 4], others: fp8}
  - {seqlens: 32768, dtype: fp8-tensor, models: *few, tp: [1, 4], others: fp8}
  - {seqlens: 2048, dtype: fp8-row, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 2048, dtype: fp8, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 2048, dtype: fp8-tensor, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 128, dtype: fp8-row, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 128, dtype: fp8, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 128, dtype: fp8-tensor, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 512, dtype: fp8-row, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 512, dtype: fp8, models: *few, tp: [1, 4], others: fp8, values: true}
  - {seqlens: 512, dtype: fp8-tensor, models: *few, tp: [1, 4], others: fp8, values: true}
  - {dtype: fp8-row, others: fp8}
  - {dtype: fp8, others: fp8}
  - {seqlens: 8192, dtype: fp8, backends: {norm: triton, swiglu: triton}, models: *few, tp: [4], others: fp8}
  - {seqlens: 512, dtype: fp8, backends: {norm: triton, swiglu: triton}, models: *few, tp: [4], others: fp8}
  - {seqlens: 8192, ep: true, models: [qwen35-35b, qwen35-122b, qwen35-397b], tp: [4], others: all}
  - {seqlens: 8192, ep: true, models: [qwen35-122b], tp: [2, 8], others: all}
  - {seqlens: 32768, ep: true, models: [qwen35-122b], tp: [4], others: all}
  - {seqlens: 2048, ep: true, models: [qwen35-122b], tp: [4], others: all}
  - {seqlens: 8192, ep: true, dtype: fp8, models: [qwen35-122b], tp: [4]}
  - {seqlens: 8192, ep: true, dtype: fp8-row, models: [qwen35-122b], tp: [4]}
  - {seqlens: 8192, ep: true, dtype: fp8-tensor, models: [qwen35-122b], tp: [4]}
  - seqlens: 8192
    models: &mixers [mamba2-2.7b, qwen35-9b+ssd, qwen35-9b+kda, qwen35-9b+comba, qwen35-9b+dplr]
    tp: [1]
    others: all
    rested: true
  - {seqlens: 8192, models: [nemotron-h-56b], tp: [1, 8], others: all}
  - {seqlens: 8192, models: [mamba2-2.7b], tp: [4], others: all}
  - {seqlens: 32768, models: *mixers, tp: [1], others: all}
  - {seqlens: 32768, models: [nemotron-h-56b], tp: [8], others: all}
  - {seqlens: 2048, models: *mixers, tp: [1], others: all}
  - {seqlens: 2048, models: [nemotron-h-56b], tp: [8], others: all}
  - {seqlens: 8x1024, models: *mixers, tp: [1], others: mixers}
  - {seqlens: 512, models: *mixers, tp: [1], others: all}
  # Many short sequences, for which the scans pad each one to a whole chunk.
  - {seqlens: 48x256, models: &heads [qwen35-35b, qwen35-122b], tp: [1, 4], others: mixers}
  - {seqlens: 96x160, models: *heads, tp: [1, 4], others: mixers}
  - {seqlens: 32x64, models: *heads, tp: [1, 4], others: mixers}
  - {seqlens: 48, batch: 192, models: *heads, tp: [1, 4], others: mixers}
  - {seqlens: 40, batch: 400, models: *heads, tp: [1, 4], others: mixers}
  - {seqlens: 16, batch: 128, models: *heads, tp: [1, 4], others: mixers}
  - {seqlens: 16384, models: [qwen35-2b, qwen35-4b, qwen35-9b, qwen35-27b, qwen35-35b, qwen35-122b, llama31-8b],
     tp: [1, 4], long_run: true}
  # Models without linear mixers.
  - {seqlens: 8192, models: &plain [llama31-8b, qwen3-30b, qwen3-32b, llama31-70b, qwen3-235b], rested: true}
  - {seqlens: 4x512, models: *plain}
  - {seqlens: 512, models: *plain}
  - {seqlens: 32768, models: *plain, tp: [1, 4, 8]}
  - {seqlens: 2048, models: *plain, tp: [1, 4]}
  - {seqlens: 128, models: *plain, tp: [1, 4]}
  - {seqlens: 4096, tp: [1, 4], models: [qwen35-0.8b, qwen35-2b, qwen35-4b, qwen35-9b, qwen35-27b, llama31-8b]}
  - {seqlens: 8192, models: &next [qwen3-next-80b], tp: [1, 4]}
  - {seqlens: 4x512, models: *next, tp: [1, 4]}
  - {seqlens: 32768, models: *next, tp: [4]}
  - {seqlens: 512, models: *next, tp: [4]}
  - {seqlens: 8192, dtype: fp8, models: &plain_fp8 [llama31-8b, qwen3-30b, qwen3-32b, qwen3-235b], tp: [1, 4]}
  - {seqlens: 2048, dtype: fp8, models: &short_fp8 [qwen35-35b, qwen35-397b, qwen3-30b, qwen3-32b, qwen3-235b],
     tp: [1, 4]}
  - {seqlens: 512, dtype: fp8, models: *short_fp8, tp: [1, 4]}
  - {seqlens: 128, dtype: fp8, models: *short_fp8, tp: [1, 4]}
  - {seqlens: 8192, dtype: fp8-row, models: *plain_fp8, tp: [1, 4]}
  - {seqlens: 2048, dtype: fp8-row, models: *short_fp8, tp: [1, 4]}
  - {seqlens: 512, dtype: fp8-row, models: *short_fp8, tp: [1, 4]}
  - {seqlens: 128, dtype: fp8-row, models: *short_fp8, tp: [1, 4]}
  # Cached prefixes, an FP8 KV cache, and the few tokens that are left of a prompt when a server cuts it.
  - {seqlens: 8192, prefix: 8160, models: &served [qwen35-4b, qwen35-122b, llama31-8b, qwen3-32b], tp: [1, 4]}
  - {seqlens: 32768, prefix: 32256, models: *served, tp: [1, 4]}
  - {seqlens: 8192, prefix: 6144, models: *served, tp: [1, 4]}
  - {seqlens: 131072, prefix: 122880, models: *served, tp: [4]}
  - {seqlens: 8192, kv_dtype: fp8, models: &fp8_kv [qwen35-2b, qwen35-122b], tp: [1, 4]}
  - {seqlens: 4x512, kv_dtype: fp8, models: *fp8_kv, tp: [1, 4]}
  - {seqlens: 256, kv_dtype: fp8, models: *fp8_kv, tp: [1, 4]}
  - {seqlens: 32768, prefix: 28672, kv_dtype: fp8, models: *fp8_kv, tp: [1, 4]}
  - {seqlens: 8192, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  - {seqlens: 1024, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  - {seqlens: 8192, prefix: 8064, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b], tp: [1, 4]}
  - {seqlens: 2x1024, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  - {seqlens: 256, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  - {seqlens: 1024, prefix: 992, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  - {seqlens: 32768, prefix: 30720, dtype: fp8-tensor, kv_dtype: fp8, models: [llama31-70b]}
  # Biases, windows, sinks, sigmoid routers and MLA. The large models run only at the TP that they are served with.
  - {seqlens: 8192, models: &small_kinds [gemma3-27b, nemotron-3-nano, qwen25-7b, mixtral-8x7b], tp: [1, 4], rested: true}
  - {seqlens: 8192, models: &large_kinds [gpt-oss-120b, kimi-linear-48b, deepseek-v3, glm-4.7, minimax-m2], tp: [8], rested: true}
  - {seqlens: 8192, models: &wide_kinds [gpt-oss-120b, kimi-linear-48b], tp: [1]}
  - {seqlens: 8192, models: [deepseek-v3, glm-4.7, minimax-m2], tp: [4]}
  - {seqlens: 8192, models: [nemotron-3-nano, mixtral-8x7b], tp: [2, 8]}
  - {seqlens: 2048, models: [nemotron-3-nano, mixtral-8x7b], tp: [2, 8]}
  - {seqlens: 2048, models: [glm-4.7], tp: [4]}
  - {seqlens: 4x600, models: *small_kinds, tp: [1, 4]}
  - {seqlens: 128, models: *small_kinds, tp: [1]}
  - {seqlens: 32768, models: *small_kinds, tp: [1]}
  # vLLM runs its Triton attention for a multimodal Gemma 3.
  - &gemma {seqlens: 8192, models: [gemma3-27b], tp: [1, 4], backends: {attention: vllm_triton}}
  - {<<: *gemma, seqlens: 4x600}
  - {<<: *gemma, seqlens: 32768}
  - {<<: *gemma, seqlens: 2048, tp: [1, 4, 8]}
  - {<<: *gemma, seqlens: 256}
  - {<<: *gemma, prefix: 6144, tp: [4]}
  - {<<: *gemma, seqlens: 32768, prefix: 32256, tp: [4]}
  - {<<: *gemma, models: &wide_heads [attention-4096-256-norm], tp: [1]}
  - {<<: *gemma, seqlens: 4x600, models: *wide_heads, tp: [1]}
  # FA3's windows, which a text-only Gemma 3 and other families run.
  - &windowed {seqlens: 8192, models: [gemma3-27b], tp: [1, 4], backends: {attention: vllm}}
  - {<<: *windowed, seqlens: 32768}
  - {<<: *windowed, seqlens: 2048, tp: [1, 8]}
  - {<<: *windowed, prefix: 6144, tp: [4, 8]}
  - {<<: *windowed, prefix: 8064, tp: [4, 8]}
  - {<<: *windowed, seqlens: 32768, prefix: 24576, tp: [8]}
  - {<<: *windowed, seqlens: 32768, prefix: 32256, tp: [8]}
  - {seqlens: 4x600, models: *large_kinds, tp: [8]}
  - {seqlens: 2048, models: [gemma3-27b, gpt-oss-120b, kimi-linear-48b], tp: [1, 8]}
  - {seqlens: 512, models: *small_kinds, tp: [1, 4]}
  - {seqlens: 512, models: *large_kinds, tp: [8]}
  - {seqlens: 512, models: *wide_kinds, tp: [1]}
  - {seqlens: 8192, prefix: 6144, models: &cached [gemma3-27b, gpt-oss-120b, deepseek-v3, kimi-linear-48b], tp: [4, 8]}
  - {seqlens: 8192, prefix: 8064, models: *cached, tp: [4, 8]}
  - {seqlens: 32768, prefix: 24576, models: *cached, tp: [8]}
  - {seqlens: 32768, prefix: 32256, models: *cached, tp: [8]}
  - {seqlens: 32768, models: *small_kinds, tp: [4]}
  - {seqlens: 32768, models: *large_kinds, tp: [8]}
  - {seqlens: 32, models: *small_kinds, tp: [1]}
  - {seqlens: 32, models: *large_kinds, tp: [8]}
  - {seqlens: 8192, dtype: fp8, models: &block_fp8 [deepseek-v3, minimax-m2], tp: [4]}
  - {seqlens: 1024, dtype: fp8, models: *block_fp8, tp: [4]}
  - {seqlens: 8192, dtype: fp8, models: [deepseek-v3], tp: [8]}
  - {seqlens: 1024, dtype: fp8, models: [deepseek-v3], tp: [8]}
  - {seqlens: 8192, kv_dtype: fp8, models: &windows [gemma3-27b, gpt-oss-120b], tp: [4]}
  - {seqlens: 2048, kv_dtype: fp8, models: *windows, tp: [4]}
  - {seqlens: 128, kv_dtype: fp8, models: *windows, tp: [4]}
  # A general grid of shapes; layersim/spec/scenarios/shape_models.py explains the names.
  - seqlens: 8192
    tp: [1]
    models: &shapes [
      mlp-512, mlp-1024, mlp-2048, mlp-4096, mlp-8192, mlp-16384, attention-2048-64, attention-4096-128,
      attention-4096-128-norm, attention-4096-256-norm, moe-2048-8, moe-4096-8, moe-8192-8, moe-2048-32, moe-4096-32,
      moe-2048-64, moe-4096-64, moe-2048-128, moe-4096-128, moe-8192-128, moe-2048-256, moe-4096-256, moe-8192-256,
    ]
  - {seqlens: 4x512, tp: [1], models: *shapes}
  - {seqlens: 512, tp: [1], models: *shapes}
  - {seqlens: 32768, tp: [1], models: *shapes}
  - {seqlens: 128, tp: [1], models: *shapes}
  # Batches of the robot models.
  - {dtype: bf16, batches: [8], others: all}
  - {dtype: bf16, batches: [32, 2]}
  - {dtype: fp8-tensor, batches: [8, 32]}
  - {dtype: fp8-row, batches: [8]}
  - {dtype: fp8, batches: [8]}
  # 4-bit weights. `+awq` adds zero points, and `+g32` has groups of 32, which take Marlin in place of Machete.
  - {seqlens: 8192, dtype: mxfp4, models: [gpt-oss-120b], tp: [1, 2, 4, 8], rested: true}
  - {seqlens: 4x600, dtype: mxfp4, models: [gpt-oss-120b], tp: [1, 2, 4, 8]}
  - {seqlens: 512, dtype: mxfp4, models: [gpt-oss-120b], tp: [1, 8]}
  - {seqlens: 32768, dtype: mxfp4, models: [gpt-oss-120b], tp: [1, 8]}
  - {seqlens: 64, dtype: mxfp4, models: [gpt-oss-120b], tp: [1, 8]}
  - seqlens: 8192
    dtype: int4
    tp: [1]
    rested: true
    models: &int4 [qwen35-35b, qwen3-32b, qwen25-7b, qwen3-30b+awq, qwen3-32b+awq, qwen25-7b+awq, qwen35-35b+g32,
      qwen35-35b+awq32]
  - {seqlens: 8192, dtype: nvfp4, models: &nvfp4 [qwen35-35b, qwen35-27b], tp: [1], rested: true}
  - {seqlens: 8192, dtype: int4, models: &int4_split [qwen35-122b, llama31-70b, llama31-70b+awq], tp: [4]}
  - {seqlens: 8192, dtype: nvfp4, models: &nvfp4_split [qwen35-397b, qwen3-235b], tp: [4]}
  - {seqlens: 1024, dtype: int4, models: *int4, tp: [1]}
  - {seqlens: 1024, dtype: nvfp4, models: *nvfp4, tp: [1]}
  - {seqlens: 1024, dtype: int4, models: *int4_split, tp: [4]}
  - {seqlens: 1024, dtype: nvfp4, models: *nvfp4_split, tp: [4]}
  - {seqlens: 128, dtype: int4, models: *int4, tp: [1]}
  - {seqlens: 128, dtype: nvfp4, models: *nvfp4, tp: [1]}
  # Context parallelism and expert ranks. Each of the `expert_ranks` is a replica at TP 1.
  - {seqlens: 65536, cp: 4, models: &long [qwen35-35b], tp: [1]}
  - {seqlens: 262144, cp: 4, models: *long, tp: [1]}
  - {seqlens: 8192, cp: 4, models: *long, tp: [1]}
  - {seqlens: 4x8192, cp: 8, models: *long, tp: [1]}
  - {seqlens: 4096, expert_ranks: 8, models: &spread [qwen35-397b], tp: [1]}
  - {seqlens: 16384, expert_ranks: 8, models: *spread, tp: [1]}
  - {seqlens: 512, expert_ranks: 8, models: *spread, tp: [1]}
  - {seqlens: 8192, expert_ranks: 8, dtype: fp8, models: &spread_fp8 [qwen35-397b, deepseek-v3], tp: [1]}
  - {seqlens: 1024, expert_ranks: 8, dtype: fp8, models: *spread_fp8, tp: [1]}
  - {seqlens: 8192, expert_ranks: 8, all2all: deepep, models: *spread, tp: [1]}
  - {seqlens: 1024, expert_ranks: 8, all2all: deepep, models: *spread, tp: [1]}
  - {seqlens: 8192, expert_ranks: 16, all2all: deepep, dtype: fp8, models: *spread_fp8, tp: [1]}
  - {seqlens: 1024, expert_ranks: 16, all2all: deepep, dtype: fp8, models: *spread_fp8, tp: [1]}
  # layersim's fused kernels. `others` times only single ops, so these get steps of their own.
  - &own_experts
    seqlens: 8192
    models: [qwen35-122b, qwen35-35b, qwen35-397b]
    tp: [4, 8, 1]
    backends: {<<: &own_glue {conv+gdn_inputs: triton, rotary: triton, kv_cache: triton, state_load: triton, state_store: triton},
      moe+moe_sum: triton}
  - &own_fp8
    <<: *own_experts
    dtype: fp8
    backends: {<<: *own_glue, moe+moe_sum: triton, norm_fp8: triton, gated_norm_fp8: triton, attention_gate_fp8: triton}
  - &own_dense {seqlens: 8192, models: [qwen35-9b], tp: [1, 4], backends: *own_glue}
  - {<<: *own_experts, seqlens: 4x512}
  - {<<: *own_fp8, seqlens: 4x512}
  - {<<: *own_dense, seqlens: 4x512}
  - {<<: *own_experts, seqlens: 256, tp: [4]}
  - {<<: *own_fp8, seqlens: 256, tp: [4]}
  - {<<: *own_dense, seqlens: 256}
  - {<<: *own_experts, seqlens: 32768, tp: [4]}
  - {<<: *own_fp8, seqlens: 32768, tp: [4]}
  - {<<: *own_dense, seqlens: 32768}
  - &own_plain {seqlens: 8192, models: [llama31-8b, qwen3-30b], tp: [1, 4], backends: {rotary: triton, kv_cache: triton}}
  - {<<: *own_plain, seqlens: 512}
  - {seqlens: 8192, models: [qwen3-30b], tp: [1, 4], backends: &summed {moe+moe_sum: triton, route: triton_decode}}
  - {seqlens: 512, models: [qwen3-30b], tp: [1, 4], backends: *summed}
  - &few_tokens {seqlens: 64, models: [qwen35-122b, qwen35-35b], tp: [4], backends: {moe: triton_decode, linear: triton}}
  - {<<: *few_tokens, backends: {linear+swiglu: triton, linear+route: triton, moe+moe_sum: triton}}
  - &few_dense {seqlens: 48, models: [llama31-8b, qwen3-32b], tp: [1, 4], backends: {linear: triton}}
  - {<<: *few_dense, seqlens: 8}
  - {<<: *few_dense, seqlens: 192}
  - {<<: *few_dense, backends: {linear+swiglu: triton}}
  - &own_apart {seqlens: 8192, models: [qwen35-122b, qwen35-35b], tp: [4], dtype: fp8, backends: {moe: triton, route: triton_decode}}
  - {<<: *own_apart, seqlens: 512}
