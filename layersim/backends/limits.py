"""The limits that backends declare. Each says why a shape cannot run, or returns None."""

from collections.abc import Callable

from layersim.ops.fp8.quantize import scaling_of
from layersim.spec.calls import Shape
from layersim.spec.errors import listing
from layersim.spec.models.precision import SCALINGS, Scaling

Limit = Callable[[Shape], str | None]
FP8_CARDS = (9, 10, 11, 12)


def one_of(dim: str, *sizes: int) -> Limit:
    return lambda shape: None if shape[dim] in sizes else f"it needs {dim} {listing(sizes)}, not {shape[dim]}"


def at_most(dim: str, size: int) -> Limit:
    return lambda shape: None if shape[dim] <= size else f"it needs {dim} of at most {size}, not {shape[dim]}"


def multiple_of(dim: str, size: int) -> Limit:
    return lambda shape: f"it needs {dim} in multiples of {size}, not {shape[dim]}" if shape[dim] % size else None


def scaled_by(*scalings: Scaling) -> Limit:
    def limit(shape: Shape) -> str | None:
        dtypes = (dtype for dtype, scaling in SCALINGS.items() if scaling in scalings)
        return None if scaling_of(shape) in scalings else f"it needs --dtype {listing(dtypes)}"

    return limit


def offsets_fit(row_elements: Callable[[Shape], int]) -> Limit:
    """For kernels that compute offsets in 32 bits, which would otherwise read the wrong memory."""

    def limit(shape: Shape) -> str | None:
        most = (2**31 - 1) // row_elements(shape)
        if shape.tokens <= most:
            return None
        return f"its 32-bit offsets hold {most:,} tokens at most; use --chunk or fewer tokens"

    return limit


def no_mask(shape: Shape) -> str | None:
    return "it takes no mask" if shape["masked"] else None


def _not_split(shape: Shape) -> str | None:
    return "it cannot norm a group that is split over ranks" if shape["split"] else None


FUSED_HEADS = at_most("head_dim", 256), multiple_of("head_dim", 8)
"""The head sizes that cuDNN and the libraries' FlashAttention kernels take."""
WHOLE_GROUPS = _not_split, at_most("dim", 2**15)
"""The limits of the libraries' copies of Mamba2's norm kernel, in which a group must fit in 64 KB."""
