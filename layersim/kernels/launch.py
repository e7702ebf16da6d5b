"""Layout checks and tile sizes for the wrappers. Plain Python, because Triton's own helpers are slow on the host."""

import torch
from torch import Tensor

WIDEST_ROW = 32_768
"""A norm holds a whole row in one program's registers."""
TILE_ELEMENTS = 2048
"""With four warps, two 16-byte loads of each input for every thread."""


def sizes(name: str, tensor: Tensor, axes: int) -> torch.Size:
    shape = tensor.shape
    if len(shape) != axes or 0 in shape:
        raise ValueError(f"{name} must have {axes} axes, none of them empty, not shape {list(shape)}")
    return shape


def require(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = torch.bfloat16, dense: bool = False
) -> tuple[int, ...]:
    """Returns the strides. Unless `dense`, only the last axis need be contiguous; `dtype=None` takes any."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")
    strides = tensor.stride()
    if not (tensor.is_contiguous() if dense else strides[-1] == 1 or shape[-1] == 1):
        where = "" if dense else " along its last axis"
        raise ValueError(f"{name} must be contiguous{where}, but its strides are {list(strides)}")
    return strides


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def dividing(size: int, most: int) -> int:
    """The largest power of two up to `most` that divides `size`."""
    return min(most, size & -size)


def whole_row(width: int, thread_values: int = 16) -> tuple[int, int]:
    """The columns and warps of a program that reduces over one row."""
    if width > WIDEST_ROW:
        raise ValueError(f"a row may have at most {WIDEST_ROW:,} values, not {width:,}")
    columns = power_of_two(width)
    return columns, min(max(columns // (32 * thread_values), 1), 16)


def tile(width: int) -> tuple[int, int]:
    """The rows and columns of an elementwise tile. Its columns divide `width` if they can, so that no lane idles."""
    columns = max(dividing(width, most=1024), 64)
    return TILE_ELEMENTS // columns, columns
