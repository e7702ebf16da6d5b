"""The ops of version 0.1 that are now options of another op. Saved files may still hold their names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Merged:
    op: str
    option: str
    places: tuple[int, ...] = ()
    """The position that each old argument, and then each result, has now. It is empty if none has moved."""

    @property
    def preset_key(self) -> str:
        return f"{self.op}({self.option})"

    def dims(self, old: Mapping[str, int]) -> dict[str, int]:
        """A bias of 0 is left out, as every option at its default is."""
        return {name: size for name, size in old.items() if size or name != "bias"} | {
            self.option: old.get(self.option, 1)
        }

    def keeps(self, old: int, dims: Mapping[str, int]) -> int:
        """Moves the bits of `Footprint.keeps`. A conv's arguments have moved only if it has a bias."""
        if not self.places or (self.op == "conv" and not dims.get("bias")):
            return old
        return sum((old >> at & 1) << place for at, place in enumerate(self.places))


MERGED = {
    "conv_bias": Merged("conv", "bias"),
    "fresh_conv": Merged("conv", "no_cache", (0, 1, 4, 3, 5)),
    "fresh_shift": Merged("token_shift", "no_cache", (0, 2, 3)),
    "linear_bias": Merged("linear", "bias"),
    "lookup": Merged("embedding", "vocab", (0, 1, 3)),
    "sigmoid_norm": Merged("gated_norm", "sigmoid", (0, 1, 2, 3, 5)),
    "gdn_l2": Merged("gdn", "l2_norm", (0, 1, 2, 3, 4, 5, 6, 8, 9)),
}


def preset_key(key: str) -> str:
    return MERGED[key].preset_key if key in MERGED else key


def by_current_op(by_op: Mapping[str, T]) -> dict[str, T]:
    """Renames the keys. The entry of a merged op wins, because it was the more specific one."""
    current = {op: value for op, value in by_op.items() if op not in MERGED}
    return current | {MERGED[op].op: value for op, value in by_op.items() if op in MERGED}
