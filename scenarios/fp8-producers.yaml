description: Both padded FP8 producers at five shapes; our kernel, eager PyTorch and torch.compile
notes:
  - triton's time is the kernel's and its wall time that of a call through its wrapper; torch is the eager formula

grid:
  producer:
    - label: norm
      op: padded_norm
      dims: {residual: false, gate: false, weight: true, gamma: true, beta: true, centered: false}
    - {label: swiglu, op: padded_swiglu}
  # Rows are padded to 16, 64, 64, 128 and 320.
  shape:
    - {label: decode, seqlens: 1, dims: {batch: 1, dim: 1280}}
    - {label: groot-dit, seqlens: 40, dims: {batch: 1, dim: 1536}}
    - {label: vla, seqlens: 51, dims: {batch: 1, dim: 2048}}
    - {label: vision, seqlens: 105, dims: {batch: 1, dim: 1280}}
    - {label: prefill, seqlens: 277, dims: {batch: 2, dim: 2048}}
  backend: [triton, torch, compile]
