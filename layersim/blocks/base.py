"""What every block shares: its way to the ops, its parameters and its cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from layersim.ops import COLLECTIVES, OPS, Op
from layersim.ops.batch import Layout
from layersim.spec.sharding import Rank
from layersim.spec.values import Values

Runner = Callable[[str, Op, tuple[Any, ...]], Any]
"""Answers a call of an op, given the calling block's name and the arguments."""

MATRIX_STD = 0.02


def run_reference(block: str, op: Op, args: tuple[Any, ...]) -> Any:
    return op.reference(*args)


@dataclass
class Site:
    """Where a model's blocks are built, and who answers their calls."""

    rank: Rank
    device: torch.device
    dtype: torch.dtype
    values: Values
    runner: Runner = run_reference

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(size, device=self.device, dtype=dtype or self.dtype)

    def parameter(self, *size: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        return nn.Parameter(self.empty(*size, dtype=dtype), requires_grad=False)


class Ops:
    """`ops.norm(...)` hands the call to the site's runner under the block's name."""

    def __init__(self, site: Site, block: str) -> None:
        self._site, self._block = site, block

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = OPS.get(name) or COLLECTIVES.get(name)
        if op is None:
            raise AttributeError(name)
        return lambda *args: self._site.runner(self._block, op, args)


class Block(nn.Module):
    """Parameters are left uninitialised until `initialise`, so that a block can be built on the meta device."""

    def __init__(self, site: Site, name: str) -> None:
        super().__init__()
        self.site, self.name, self.ops = site, name, Ops(site, name)

    def initialise(self, generator: torch.Generator) -> None:
        for parameter in self.parameters(recurse=False):
            parameter.normal_(0, MATRIX_STD, generator=generator)

    def revalue(self) -> None:
        """Follows a change of the site's gates or routing."""

    def allocate(self, layout: Layout) -> None:
        """Makes the caches for a step's sequences."""

    def fill(self) -> None:
        """Gives the caches their first values."""

    def caches(self) -> dict[str, list[Tensor]]:
        """What lasts between chunks, under `state` or `kv`."""
        return {}

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self.site.rank.tp == 1 else self.ops.all_reduce(x, self.site.rank.tp)
