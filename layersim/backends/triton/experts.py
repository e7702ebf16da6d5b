"""Our kernels for routed experts."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import scaled_by
from layersim.backends.triton.library import HOPPER, LIBRARY, of_part, sorted_expert_limits
from layersim.spec.models.precision import BLOCK

BF16, FP8 = sorted_expert_limits(64), (scaled_by("block"), *sorted_expert_limits(BLOCK))


@LIBRARY.backend("moe", "layersim_experts_up", limits=BF16, generations=HOPPER, sensitive=True)
def experts(*args: Any) -> Tensor:
    from layersim.kernels.experts import experts

    return experts(*args)


@LIBRARY.backend(
    "moe+moe_sum", "layersim_experts_up", limits=(of_part("moe", *BF16),), generations=HOPPER, sensitive=True
)
def summed_experts(*args: Any) -> Tensor:
    from layersim.kernels.prefill.many_rows import summed_experts

    return summed_experts(*args)


@LIBRARY.backend("moe_fp8", "layersim_experts_up_fp8", limits=FP8, generations=HOPPER, sensitive=True)
def experts_fp8(*args: Any) -> Tensor:
    from layersim.kernels.prefill.experts import experts

    return experts(args[:2], args[2:4], args[4:6], *args[6:10])


@LIBRARY.backend(
    "moe_fp8+moe_sum", "layersim_experts_up_fp8", limits=(of_part("moe", *FP8),), generations=HOPPER, sensitive=True
)
def summed_experts_fp8(*args: Any) -> Tensor:
    from layersim.kernels.prefill.experts import summed_experts

    return summed_experts(args[:2], args[2:4], args[4:6], *args[6:10], *args[12:])
