"""The ways to lay a model out over a number of GPUs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from layersim.spec.models.blocks import ExpertsSpec
from layersim.spec.models.catalog import Config
from layersim.spec.request.parallelism import GATHERED, Parallelism, valid_expert_ranks

Layout = dict[str, Any]
"""Keywords of `simulate`."""


def layouts_of(
    config: Config, gpus: int, mode: str, exchanges: Sequence[str | None], allows: Callable[[Layout], bool]
) -> Iterator[Layout]:
    """Each layout uses all the GPUs. `exchanges` are the values of `--all2all` to try, and None is its default.

    A size of TP, PP or CP that is not allowed on its own is listed once, and not combined with the others.
    """
    axes = ("tp", "pp", "cp") if mode == "train" else ("tp",)

    def filled(sizes: dict[str, int]) -> Layout:
        split = dict.fromkeys(axes, 1) | sizes
        return {"tp": 1, "ep": False, "dp": gpus // math.prod(split.values())} | split

    splits: list[dict[str, int]] = [{}]
    for axis in axes:
        refused = [size for size in divisors(gpus)[1:] if not allows(filled({axis: size}))]
        yield from (filled({axis: size}) for size in refused)
        splits = [own | {axis: n} for own in splits for n in divisors(filled(own)["dp"]) if n not in refused]
    for layout in map(filled, splits):
        yield layout
        yield from (layout | experts for experts in _whole_experts(config, layout, exchanges))


def _whole_experts(config: Config, layout: Layout, exchanges: Sequence[str | None]) -> Iterator[Layout]:
    """Fewer expert ranks than TP ranks are left out, because each TP group would hold the experts several times."""
    tp = layout["tp"]
    if tp > 1 and any(isinstance(spec, ExpertsSpec) for spec in config.blocks.values()):
        yield {"ep": True}
    for ranks in valid_expert_ranks(config, Parallelism(**layout)):
        for exchange in exchanges:
            # The TP ranks alone gather nothing, which is `ep`.
            if ranks > tp or (ranks == tp and exchange not in (None, GATHERED)):
                yield {"expert_ranks": ranks} | ({"all2all": exchange} if exchange else {})


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if not count % each]
