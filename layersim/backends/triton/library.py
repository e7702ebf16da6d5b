"""What the adapters of our kernels share."""

from dataclasses import replace

from layersim.backends.base import Library
from layersim.backends.limits import Limit, at_most, multiple_of, offsets_fit
from layersim.spec.calls import Shape

LIBRARY = Library("triton", ("triton",), "triton")
HOPPER = (9,)
ROUTE_LIMITS = at_most("experts", 1024), at_most("top_k", 32)


def of_part(part: str, *limits: Limit) -> Limit:
    """Applies limits to one part of a fused op, whose shape has that part's sizes under a prefix."""

    def first_reason(shape: Shape) -> str | None:
        dims = tuple((key.removeprefix(f"{part}."), size) for key, size in shape.dims)
        reason = next(filter(None, (limit(replace(shape, dims=dims)) for limit in limits)), None)
        return reason and f"for {part}, {reason}"

    return first_reason


def sorted_expert_limits(multiple: int) -> tuple[Limit, ...]:
    # Addresses are 64 bits wide in all our kernels, but the sort numbers the tokens' choices in 32.
    choices = offsets_fit(lambda shape: shape["top_k"])
    return multiple_of("hidden", multiple), multiple_of("width", multiple), at_most("held", 1023), choices
