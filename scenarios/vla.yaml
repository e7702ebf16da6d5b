description: One call of every robot model, by dtype

grid:
  model: [groot-n1.5, groot-n1.6, groot-n1.7, pi0, pi0.5, lingbot-vla]
  dtype: [bf16, fp8-tensor, fp8-row, fp8]
