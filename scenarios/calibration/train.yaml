# What `layersim calibrate --mode train` measures; prefill.yaml explains the keys. A training point costs several times
# a prefill's, and each set of head counts compiles for minutes, so the lengths are few. Time and memory are close to
# linear in the tokens, apart from attention's.
models: [qwen35-0.8b, qwen35-2b, qwen35-4b, qwen35-9b, qwen35-35b, qwen35-122b, qwen35-27b, qwen35-397b]
tp: [1, 4, 8]
preset: train
# With Triton 3.6 on Hopper, fla has no backward pass for SSD.
most_tokens: {ssd: {fla: 1}}

workloads:
  - {mode: train, seqlens: 8192, preset: transformers, models: &small [qwen35-0.8b, qwen35-2b, qwen35-4b, qwen35-9b],
     tp: [1], others: mixers}
  - {mode: train, seqlens: 2048, preset: transformers, models: [qwen35-0.8b], tp: [1], others: all, values: true}
  - {mode: train, seqlens: 2048, preset: transformers, models: *small, tp: [1], others: mixers}
  - {mode: train, seqlens: 8192, tp: [1, 4], others: all}
  - {mode: train, seqlens: 8192, tp: [1], others: all,
     models: &mixers [mamba2-2.7b, qwen35-9b+ssd, qwen35-9b+kda, qwen35-9b+comba, qwen35-9b+dplr]}
  - {mode: train, seqlens: 8192, models: [nemotron-h-56b], tp: [8], others: all}
  - {mode: train, seqlens: 8192, models: [mamba2-2.7b], tp: [4]}
  - {mode: train, seqlens: 8192, ep: true, models: [qwen35-122b], tp: [4]}
  - {mode: train, seqlens: 8x1024, preset: transformers, models: [qwen35-0.8b, qwen35-4b], tp: [1], others: mixers}
  # The optimizer and the sums of micro-batches depend on the weights alone, so a short step serves.
  - {mode: train, seqlens: 2048, accumulate: 2, optimizer_state: fp32, models: [qwen35-0.8b, qwen35-9b, qwen35-122b],
     tp: [4], others: all}
  - {mode: train, seqlens: 2048, tp: [1, 4], others: all}
  - {mode: train, seqlens: 8x1024, models: [qwen35-0.8b, qwen35-9b, qwen35-122b], tp: [1, 4], others: mixers}
  - {mode: train, seqlens: 8192, models: [qwen35-9b, qwen35-122b], tp: [4], others: mixers, values: true}
  - {mode: train, seqlens: 2048, models: *mixers, tp: [1]}
  - {mode: train, seqlens: 32768, models: [qwen35-9b, qwen35-122b], tp: [4], others: mixers}
  - {mode: train, seqlens: 16384, preset: transformers, models: [qwen35-0.8b], tp: [1], others: mixers}
  - {mode: train, seqlens: 8192, preset: transformers, models: &moe [qwen35-35b, qwen3-30b], tp: [1, 4]}
  - {mode: train, seqlens: 2048, preset: transformers, models: *moe, tp: [1, 4]}
  - {mode: train, seqlens: 16384, preset: transformers, models: *moe, tp: [4]}
  - {mode: train, seqlens: 32768, models: *moe, tp: [1, 4]}
  - {mode: train, seqlens: 20480, models: [qwen35-35b], tp: [1]}
  - {mode: train, seqlens: 8192, models: &plain [qwen3-30b, llama31-8b], tp: [1, 4]}
  - {mode: train, seqlens: 2048, models: *plain, tp: [1, 4]}
  - {mode: train, seqlens: 8192, preset: transformers, models: [llama31-8b], tp: [1]}
  - {mode: train, seqlens: 2048, preset: transformers, models: [llama31-8b], tp: [1]}
  - {mode: train, seqlens: 4096, models: [qwen35-0.8b, qwen35-2b], tp: [1]}
  # Biases, windows, sinks, sigmoid routers and MLA.
  - {mode: train, seqlens: 8192, models: &small_kinds [qwen25-7b, gemma3-27b, nemotron-3-nano], tp: [4]}
  - {mode: train, seqlens: 2048, models: *small_kinds, tp: [4]}
  - {mode: train, seqlens: 8192, models: &large_kinds [kimi-linear-48b, deepseek-v3, glm-4.7, minimax-m2, gpt-oss-120b], tp: [8]}
  - {mode: train, seqlens: 2048, models: *large_kinds, tp: [8]}
  - {mode: train, seqlens: 4096, models: [llama31-70b, qwen3-30b], tp: [1]}
  # FP8. The casts are compiled for each size of a GEMM, so the points are few and far apart.
  - {mode: train, seqlens: 8192, dtype: fp8-tensor, models: &fp8_whole [llama31-8b, qwen35-35b], tp: [1]}
  - {mode: train, seqlens: 8192, dtype: fp8-row, models: *fp8_whole, tp: [1]}
  - {mode: train, seqlens: 8192, dtype: fp8-tensor, models: &fp8_split [llama31-70b, qwen35-27b], tp: [4]}
  - {mode: train, seqlens: 8192, dtype: fp8-row, models: *fp8_split, tp: [4]}
  - {mode: train, seqlens: 2x8192, dtype: fp8-tensor, models: [llama31-8b], tp: [1]}
  - {mode: train, seqlens: 2x8192, dtype: fp8-row, models: [llama31-8b], tp: [1]}
  - {mode: train, seqlens: 2048, dtype: fp8-tensor, models: &fp8_short [llama31-8b, qwen3-30b], tp: [1]}
  - {mode: train, seqlens: 2048, dtype: fp8-row, models: *fp8_short, tp: [1]}
  # Context parallelism and expert ranks.
  - {mode: train, seqlens: 8192, cp: 4, models: [qwen35-35b], tp: [1]}
  - {mode: train, seqlens: 65536, cp: 4, models: [qwen35-35b], tp: [1]}
  - {mode: train, seqlens: 4096, expert_ranks: 16, models: &spread [qwen35-35b, qwen3-30b, qwen3-235b], tp: [1]}
  - {mode: train, seqlens: 4x4096, expert_ranks: 8, models: *spread, tp: [1]}
  - {mode: train, seqlens: 8192, expert_ranks: 8, models: [nemotron-3-nano], tp: [1]}
  # layersim's kernels.
  - &own
    mode: train
    seqlens: 8192
    models: [qwen35-35b, qwen35-122b, qwen35-397b]
    tp: [4]
    backends: {<<: &own_dense {conv+gdn_inputs: triton_train, norm: triton, gated_norm: triton, swiglu: triton, optimizer: triton},
      moe+moe_sum: triton_train, route: triton_train}
  - &dense {<<: *own, models: [qwen35-9b], tp: [1, 4], backends: *own_dense}
  - {<<: *own, seqlens: 2048}
  - {<<: *dense, seqlens: 2048}
  - {<<: *dense, backends: {conv: triton_train}}
  - {<<: *own, models: [qwen3-30b], tp: [1, 4], backends: {moe+moe_sum: triton_train, route: triton_train, norm: triton}}
  # A workload without `seqlens` fine-tunes the robot models, by default with their own recipes. A call that is frozen,
  # or has a frozen operand, has samples of its own, so each usual choice of `freeze` is measured.
  - {mode: train, batch: 8, models: &robots [groot-n1.6, pi0.5, lingbot-vla, groot-n1.5, groot-n1.7, pi0]}
  # Other backends are timed only where the language stage is frozen, since fla's SwiGLU compiles its backward for minutes.
  - {mode: train, batch: 8, models: [groot-n1.5], others: all}
  - {mode: train, batches: [32, 16], models: &groots [groot-n1.6, groot-n1.5, groot-n1.7]}
  - {mode: train, batches: [8, 32], freeze: vision+language, models: *robots}
  - {mode: train, batch: 8, freeze: none, models: *groots}
  - {mode: train, batches: [1, 4], models: *robots}
  - {mode: train, batch: 8, freeze: vision, models: *robots}
  - {mode: train, batch: 8, freeze: language, models: *robots}
  - {mode: train, batch: 1, accumulate: 2, optimizer_state: fp32, models: [groot-n1.6, pi0.5]}
