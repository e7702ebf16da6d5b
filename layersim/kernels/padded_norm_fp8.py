"""Adaptive RMSNorm, quantised into the padded operand of an FP8 GEMM."""

from torch import Tensor

from layersim.kernels.adaptive_norm import adaptive_norm


def padded_norm_fp8(
    x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, scale: Tensor, out: Tensor, eps: float = 1e-6
) -> Tensor:
    """Fills and returns out [batch * padded, dim]: each batch entry's rows, then zeros up to `padded`.

    The rows are ((1 + gamma) * rmsnorm(x) * weight + beta) / scale, of x [batch, rows, dim] and weight [dim].
    gamma and beta [batch, dim] may be slices of wider rows.
    """
    return adaptive_norm(x, None, None, weight, gamma, beta, eps, False, scale, out)[0]
