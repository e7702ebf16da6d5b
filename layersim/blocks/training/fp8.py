"""FP8 training for any block. The weights stay in bf16, and the large projections cast their operands."""

from typing import Any

from torch import Tensor, nn

from layersim.blocks.training.cacheless import CachelessOps
from layersim.spec.models.precision import GEMM_MULTIPLE

NOTE = (
    "FP8 is used for the three GEMMs of each large projection, and their rows include the casts; routed experts, "
    "routers, small projections, attention, the head, the weights, the gradients and all traffic stay in bf16"
)


class CastWeight(nn.Parameter):
    """A bf16 weight whose GEMMs run in FP8."""


class Fp8TrainingOps(CachelessOps):
    def matrix(self, *size: int) -> Any:
        """As in torchao, a matrix that does not fill the GEMM's tiles is left as it is."""
        if any(each % GEMM_MULTIPLE for each in size):
            return super().matrix(*size)
        return CastWeight(self._context.empty(*size), requires_grad=False)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, CastWeight):
            return super().linear(x, weight, bias)
        return self.call("linear_fp8_dynamic", x, weight, bias, self._context.precision.scaling)
