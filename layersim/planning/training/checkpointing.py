"""Which calls of a checkpointed layer keep their results, and so do not run again."""

from layersim.ops import Op

ATTENTION = ("attention", "mla")


class SelectivePolicy:
    """torchtitan's selective-op policy: attention and every second projection are kept, starting with the first.

    As there, no FP8 projection is kept or counted. It must see one layer's calls in order.
    """

    def __init__(self) -> None:
        self._projections, self._kept = 0, False

    def keeps(self, op: Op) -> bool:
        if op.family == "linear" and not op.fp8_math:
            self._projections += 1
            self._kept = self._projections % 2 == 1
        elif op.name != "all_reduce":  # it sums the last result in place, and so is kept with it
            self._kept = op.family in ATTENTION
        return self._kept
