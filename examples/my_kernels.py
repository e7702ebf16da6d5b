"""A kernel of one's own, for docs/guides/kernel-author.md. From the repository's root:

layersim compare qwen35-9b --backend swiglu=compile,examples.my_kernels:swiglu
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def my_swiglu_kernel(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gate = tl.load(gate_up + row * 2 * width + columns, mask=inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * width + width + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu(gate_up: Tensor) -> Tensor:
    """Takes and returns what `layersim.ops.dense.Swiglu.reference` does."""
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = torch.empty(tokens, width, dtype=gate_up.dtype, device=gate_up.device)
    my_swiglu_kernel[tokens, triton.cdiv(width, BLOCK)](gate_up, out, width, BLOCK)
    return out


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        """In plain PyTorch; a backward kernel would be launched here."""
        gate, up = ctx.saved_tensors[0].float().chunk(2, dim=1)
        sigmoid = gate.sigmoid()
        slopes = up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
        return torch.cat([gradient * slope for slope in slopes], dim=1).to(gradient.dtype)


def trainable_swiglu(gate_up: Tensor) -> Tensor:
    """For `--mode train`: autograd cannot see through a Triton kernel."""
    return _Swiglu.apply(gate_up)
