"""DeepGEMM, as the vllm package carries and sets it up. It compiles with nvcc for each matrix size."""

from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.limits import scaled_by
from layersim.ops.fp8.gemm import LinearFp8
from layersim.spec.models.precision import Scaling

LIBRARY = Library("deep_gemm", ("vllm",), "vllm")


@LIBRARY.backend("linear_fp8", "deep_gemm", limits=(scaled_by("block"),), generations=(9,))
def linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, scaling: Scaling
) -> Tensor:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    out = LinearFp8().outputs(x, x_scales, weight)
    fp8_gemm_nt((x, x_scales), (weight, scales), out, is_deep_gemm_e8m0_used=False)
    return out if bias is None else out.add_(bias)
