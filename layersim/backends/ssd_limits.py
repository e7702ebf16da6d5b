"""What the three libraries' copies of Mamba2's norm kernel refuse."""

from layersim.backends.base import at_most
from layersim.spec.calls import Shape


def _not_split(shape: Shape) -> str | None:
    return "it cannot norm a group that is split over ranks" if shape["split"] else None


# A group must fit in 64 KB.
WHOLE_GROUPS = _not_split, at_most("dim", 2**15)
