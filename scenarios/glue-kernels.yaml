description: Our memory-bound kernels beside every library that has the op, at 8,192 tokens

set: {seqlens: 8192}

# The sizes of qwen35-122b at TP 4. SwiGLU and the FP8 ops have those of qwen35-9b at TP 2, a dense model.
grid:
  kernel:
    - {label: norm triton, op: norm, backend: triton, dims: &norm {hidden: 3072, residual: true, zero_centered: true}}
    - {label: norm compile, op: norm, backend: compile, dims: *norm}
    - {label: norm vllm, op: norm, backend: vllm, dims: *norm}
    - {label: norm flashinfer, op: norm, backend: flashinfer, dims: *norm}
    - {label: norm sgl_kernel, op: norm, backend: sgl_kernel, dims: *norm}
    - {label: norm fla, op: norm, backend: fla, dims: *norm}
    - {label: norm liger, op: norm, backend: liger, dims: *norm}
    - {label: norm_fp8 triton, op: norm_fp8, backend: triton, dims: &norm-fp8 {hidden: 4096, residual: true, zero_centered: true, by_row: true, by_block: false, keep: false}}
    - {label: norm_fp8 compile, op: norm_fp8, backend: compile, dims: *norm-fp8}
    - {label: norm_fp8 vllm, op: norm_fp8, backend: vllm, dims: *norm-fp8}
    - {label: swiglu triton, op: swiglu, backend: triton, dims: &swiglu {width: 6144}}
    - {label: swiglu compile, op: swiglu, backend: compile, dims: *swiglu}
    - {label: swiglu vllm, op: swiglu, backend: vllm, dims: *swiglu}
    - {label: swiglu flashinfer, op: swiglu, backend: flashinfer, dims: *swiglu}
    - {label: swiglu sgl_kernel, op: swiglu, backend: sgl_kernel, dims: *swiglu}
    - {label: swiglu fla, op: swiglu, backend: fla, dims: *swiglu}
    - {label: swiglu liger, op: swiglu, backend: liger, dims: *swiglu}
    - {label: swiglu_fp8 triton, op: swiglu_fp8, backend: triton, dims: &swiglu-fp8 {width: 6144, by_row: true, by_block: false}}
    - {label: swiglu_fp8 compile, op: swiglu_fp8, backend: compile, dims: *swiglu-fp8}
    - {label: conv triton, op: conv, backend: triton, dims: &conv {channels: 3072, width: 4}}
    - {label: conv vllm, op: conv, backend: vllm, dims: *conv}
    - {label: conv fla, op: conv, backend: fla, dims: *conv}
    - {label: conv sgl_kernel, op: conv, backend: sgl_kernel, dims: *conv}
    - {label: gdn_inputs triton, op: gdn_inputs, backend: triton, dims: &gdn-inputs {key_heads: 4, value_heads: 16, key_dim: 128, value_dim: 128}}
    - {label: gdn_inputs compile, op: gdn_inputs, backend: compile, dims: *gdn-inputs}
    - {label: gdn_inputs vllm, op: gdn_inputs, backend: vllm, dims: *gdn-inputs}
    - {label: gdn_inputs fla, op: gdn_inputs, backend: fla, dims: *gdn-inputs}
    - {label: gated_norm triton, op: gated_norm, backend: triton, dims: &gated-norm {heads: 16, dim: 128}}
    - {label: gated_norm compile, op: gated_norm, backend: compile, dims: *gated-norm}
    - {label: gated_norm vllm, op: gated_norm, backend: vllm, dims: *gated-norm}
    - {label: gated_norm fla, op: gated_norm, backend: fla, dims: *gated-norm}
    - {label: moe_sum triton, op: moe_sum, backend: triton, dims: &moe-sum {hidden: 3072, top_k: 8, shared: true}}
    - {label: moe_sum compile, op: moe_sum, backend: compile, dims: *moe-sum}
    - {label: moe_sum vllm, op: moe_sum, backend: vllm, dims: *moe-sum}
