"""What the padded FP8 producers share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.launch import require, sizes


@triton.jit
def quantised(values: tl.tensor, scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    """fp32 to e4m3, by way of bf16 as an unfused layer would go; +0 where not `live`."""
    # `/` is approximate on a GPU, and quotients of bf16 values often lie exactly between two e4m3 values.
    scaled = tl.div_rn(values.to(tl.bfloat16).to(tl.float32), tl.load(scale))
    clamped = tl.clamp(scaled, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(live, clamped, 0.0).to(tl.float8e4nv)


def padded_rows(out: Tensor, scale: Tensor, batch: int, rows: int, dim: int) -> int:
    """Checks the buffer and the scale, and returns the buffer's rows for each batch entry."""
    total = sizes("out", out, 2)[0]
    if total % batch or total < batch * rows:
        raise ValueError(f"out must have {batch} x padded rows, with padded at least {rows}, not {total} rows")
    require("out", out, (total, dim), torch.float8_e4m3fn, dense=True)
    if scale.numel() != 1 or scale.dtype != torch.float32:
        raise ValueError(f"scale must be one torch.float32 value, not {scale.dtype} {list(scale.shape)}")
    return total // batch
