"""Our kernels for routed experts."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import Limit, at_most, multiple_of, offsets_fit, scaled_by
from layersim.backends.triton.library import LIBRARY, unverified
from layersim.spec.calls import Shape
from layersim.spec.models.precision import BLOCK


def _limits(multiple: int) -> tuple[Limit, ...]:
    # Addresses are 64 bits wide in all our kernels, but the sort numbers the tokens' choices in 32.
    choices = offsets_fit(lambda shape: shape["top_k"])
    return multiple_of("hidden", multiple), multiple_of("width", multiple), at_most("held", 1023), choices


def _of_experts(limits: tuple[Limit, ...]) -> tuple[Limit, ...]:
    """The same limits for a fused op, whose shape has the experts' sizes under a prefix."""

    def first_reason(shape: Shape) -> str | None:
        own = Shape.of(shape.tokens, (), (), **{key.removeprefix("moe."): size for key, size in shape.dims})
        return next(filter(None, (limit(own) for limit in limits)), None)

    return (first_reason,)


BF16, FP8 = _limits(64), (scaled_by("block"), *_limits(BLOCK))
HOPPER: dict[str, Any] = {"generations": (9,), "sensitive": True}


@LIBRARY.backend("moe", "layersim_experts_up", limits=BF16, **HOPPER)
def experts(*args: Any) -> Tensor:
    from layersim.kernels.experts import experts

    return experts(*args)


@unverified("moe+moe_sum", "layersim_experts_up", limits=_of_experts(BF16), **HOPPER)
def summed_experts(x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
    from layersim.kernels.prefill.experts import summed_experts

    return summed_experts((x, None), (gate_up, None), (down, None), *rest)


@unverified("moe_fp8", "layersim_experts_up_fp8", limits=FP8, **HOPPER)
def experts_fp8(*args: Any) -> Tensor:
    from layersim.kernels.prefill.experts import experts

    return experts(args[:2], args[2:4], args[4:6], *args[6:10])


@unverified("moe_fp8+moe_sum", "layersim_experts_up_fp8", limits=_of_experts(FP8), **HOPPER)
def summed_experts_fp8(*args: Any) -> Tensor:
    from layersim.kernels.prefill.experts import summed_experts

    return summed_experts(args[:2], args[2:4], args[4:6], *args[6:10], *args[12:])
