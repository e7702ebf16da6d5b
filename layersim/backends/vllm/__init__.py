"""vLLM's kernels, with the copies and tables that its own layers put around them."""

from layersim.backends.vllm import (
    attention,
    cutlass_moe,
    dense,
    four_bit,
    four_bit_moe,
    fp8,
    gdn,
    mamba,
    mla,
    moe,
    qk_norm,
    recurrences,
    triton_attention,
)
from layersim.backends.vllm.library import LIBRARY

__all__ = [
    "LIBRARY",
    "attention",
    "cutlass_moe",
    "dense",
    "four_bit",
    "four_bit_moe",
    "fp8",
    "gdn",
    "mamba",
    "mla",
    "moe",
    "qk_norm",
    "recurrences",
    "triton_attention",
]
