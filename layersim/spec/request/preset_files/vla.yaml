schema: 1
description: For robot models. PyTorch's GEMMs and attention, and one kernel for each piece of glue
backends:
  embedding: compile
  norm: triton
  swiglu: triton
  gelu: triton
  rotary: compile
  quantize: compile
  padded_quantize: triton
  linear_fp8: [deep_gemm, torch]
