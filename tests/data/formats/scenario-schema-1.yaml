description: RMSNorm with and without the residual add, on the grid of SGLang's benchmark
notes:
  - SGLang's benchmark also times cloning the inputs; this one restores them outside the timed calls

set:
  op: norm
  dims: {zero_centered: false}
  graphs: true

# torch is the formula in eager fp32 steps, as transformers has it; triton is layersim's own kernel.
grid:
  dims.residual: [false, true]
  dims.hidden: [4096, 6144]
  batch: [1, 4, 16, 64]
  seqlens: [64, 128, 256, 512, 1024]
  backend: [torch, flashinfer, vllm, sgl_kernel, triton]
