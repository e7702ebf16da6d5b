"""The sizes of one op call: all that its cost depends on, apart from the values."""

from dataclasses import dataclass, replace
from typing import Literal

from layersim.spec.request.training import FORWARD, RECOMPUTE

Lane = Literal["", "side", "main"]
"""A call on the `side` stream overlaps with the `main` calls that follow it. Other calls overlap with nothing."""

NO_BACKWARD, FROZEN_WEIGHTS, FROZEN_INPUTS = FROZEN = ("no_backward", "frozen_weights", "frozen_inputs")
"""Switches in the shape of a training call that makes no gradients, none for its weights, or none for an input.

Such a call runs other kernels and saves other tensors, so its samples are kept apart from those of the whole call.
"""


@dataclass(frozen=True)
class Shape:
    dims: tuple[tuple[str, int], ...]
    """Sizes and switches that the model fixes, such as head counts."""
    tokens: int
    lengths: tuple[int, ...] = ()
    """New tokens of each sequence; empty for ops that treat all tokens alike."""
    prefixes: tuple[int, ...] = ()
    """Tokens of each sequence that earlier chunks have handled; empty for ops whose cost ignores them."""

    @classmethod
    def of(cls, tokens: int, lengths: tuple[int, ...] = (), prefixes: tuple[int, ...] = (), **dims: int) -> "Shape":
        return cls(tuple((name, int(size)) for name, size in dims.items()), tokens, lengths, prefixes)

    def __getitem__(self, name: str) -> int:
        for key, size in self.dims:
            if key == name:
                return size
        raise KeyError(name)

    def get(self, name: str, default: int) -> int:
        return dict(self.dims).get(name, default)

    @property
    def frozen(self) -> tuple[str, ...]:
        """Those of the `FROZEN` switches that are on."""
        return tuple(name for name, _ in self.dims if name in FROZEN)

    def __str__(self) -> str:
        parts = [f"tokens={self.tokens}"]
        if len(self.lengths) > 1:
            parts.append(f"sequences={len(self.lengths)}")
        if any(self.prefixes):
            parts.append(f"prefix={max(self.prefixes)}")
        return " ".join(parts + [f"{name}={size}" for name, size in self.dims])


@dataclass(frozen=True)
class Call:
    block: str
    op: str
    shape: Shape
    phase: str = ""
    """The phase of a training step, or `decode`. It is empty in a prefill."""
    lane: Lane = ""
    launches: int = 0
    """How many kernels it launches, for a call whose shape does not determine that. It is 0 for all others."""

    @property
    def timed_as(self) -> "Call":
        """A recomputed call does the same work as the forward call, so it uses that call's time."""
        return replace(self, phase=FORWARD) if self.phase == RECOMPUTE else self

    @property
    def unfrozen(self) -> "Call":
        """The call as its block makes it, whatever is frozen."""
        return replace(self, shape=replace(self.shape, dims=tuple(d for d in self.shape.dims if d[0] not in FROZEN)))

    @property
    def has_backward(self) -> bool:
        """Whether a training step's backward pass goes through this call of its forward pass."""
        return not self.shape.get(NO_BACKWARD, 0)


@dataclass(frozen=True)
class Footprint:
    """The memory that one backend takes for one call of a training step."""

    scratch_bytes: int = 0
    """The peak above what a forward call holds on return, or above a backward call's start, with its gradients."""
    saved_bytes: int = 0
    """What is kept for the backward pass, besides arguments and results."""
    keeps: int = 0
    """A bit mask over the arguments and then the results. A set bit means that the backward pass keeps it."""
