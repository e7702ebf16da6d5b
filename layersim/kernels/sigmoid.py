"""A sigmoid of five instructions. `tl.sigmoid` takes about twice as many, which shows beside a 16-byte load."""

import triton
import triton.language as tl


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a positive x, to a few units in the last place, without the range checks of a division."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + tl.exp2(x * -1.4426950408889634))
