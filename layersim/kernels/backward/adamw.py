"""AdamW over several tensors in one launch, which reads and writes each value once."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import ceil_div, require

VALUES, WARPS = 1024, 4
"""With these in a program, each thread makes one 16-byte load of each bf16 operand."""
TENSORS = 12
"""The most weights in one launch. Each adds a branch to the kernel."""


@triton.jit
def _update(tensors: tl.tuple, place: tl.tensor, inside: tl.tensor, step: tl.tensor, settings: tl.tuple) -> None:
    rate, beta1, beta2, eps, decay = settings
    gradient = tl.load(tensors[1] + place, inside, 0.0).to(tl.float32)
    mean = tl.load(tensors[2] + place, inside, 0.0).to(tl.float32)
    square = tl.load(tensors[3] + place, inside, 0.0).to(tl.float32)
    weight = tl.load(tensors[4 if len(tensors) == 5 else 0] + place, inside, 0.0).to(tl.float32)
    steps = tl.load(step)
    mean = beta1 * mean + (1.0 - beta1) * gradient
    square = beta2 * square + (1.0 - beta2) * gradient * gradient
    spread = tl.sqrt(square) * tl.rsqrt(1.0 - tl.exp2(steps * tl.log2(beta2))) + eps
    weight = weight * (1.0 - rate * decay) - rate / (1.0 - tl.exp2(steps * tl.log2(beta1))) * mean / spread
    tl.store(tensors[0] + place, weight, inside)
    tl.store(tensors[2] + place, mean, inside)
    tl.store(tensors[3] + place, square, inside)
    if len(tensors) == 5:
        tl.store(tensors[4] + place, weight, inside)


@triton.jit
def layersim_adamw(
    groups: tl.tuple, sizes: tl.tuple, firsts: tl.tuple, step: tl.tensor, settings: tl.tuple, VALUES: tl.constexpr
) -> None:
    program = tl.program_id(0)
    for index in tl.static_range(len(groups)):
        if (program >= firsts[index]) & (program < firsts[index + 1]):
            place = (program - firsts[index]).to(tl.int64) * VALUES + tl.arange(0, VALUES)
            _update(groups[index], place, place < sizes[index], step, settings)


def adamw(groups: Sequence[tuple[Tensor, ...]], step: Tensor, settings: tuple[float, ...]) -> None:
    """Each group is a weight, its gradient, its two moments and perhaps its master copy. All are updated in place.

    step is the fp32 number of this step, from 1. `settings` are the rate, both betas, eps and the weight decay.
    """
    require("step", step, (), torch.float32, dense=True)
    for group in groups:
        for name, tensor in zip(("a weight", "a gradient", "a mean", "a square", "a master"), group, strict=False):
            require(name, tensor, group[0].shape, dtype=None, dense=True)
    for first in range(0, len(groups), TENSORS):
        own = tuple(groups[first : first + TENSORS])
        sizes = tuple(group[0].numel() for group in own)
        firsts = tuple(accumulate((ceil_div(size, VALUES) for size in sizes), initial=0))
        layersim_adamw[(firsts[-1],)](own, sizes, firsts, step, tuple(map(float, settings)), VALUES, num_warps=WARPS)
