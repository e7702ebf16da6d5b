"""SwiGLU, quantised into the padded operand of an FP8 GEMM."""

from torch import Tensor

from layersim.kernels.activation import activation


def padded_swiglu_fp8(gate: Tensor, up: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """Fills and returns out [batch * padded, dim]: all batch * rows rows of silu(gate) * up / scale, then zeros.

    gate and up [batch, rows, dim] may be slices of wider rows, such as the halves of one projection.
    """
    return activation("silu", gate, up, scale, out)
