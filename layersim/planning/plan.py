"""The calls and the memory of one step."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from layersim.ops.batch import Layout
from layersim.spec.calls import Call
from layersim.spec.engines import Engine
from layersim.spec.models.config import Layer
from layersim.spec.models.precision import Precision
from layersim.spec.request.parallelism import Rank
from layersim.spec.results.step import Host, KernelRow

if TYPE_CHECKING:
    from layersim.planning.modes.base import Mode

BY_SIZE = "multi_tensor_apply"
"""PyTorch launches these kernels once for a fixed number of elements, so a shard needs fewer of them."""


@dataclass(frozen=True)
class ResidentMemory:
    """What a rank keeps for the whole step."""

    parameters: int
    weight_bytes: int
    state_bytes: int
    kv_bytes: int
    routed_parameters: int = 0
    routed_bytes: int = 0
    """The routed experts' part of `parameters` and of `weight_bytes`."""

    @staticmethod
    def sum(parts: Iterable["ResidentMemory"], scale: float = 1.0) -> "ResidentMemory":
        return ResidentMemory(
            *(round(sum(column) * scale) for column in zip(*(vars(p).values() for p in parts), strict=True))
        )


@dataclass(frozen=True)
class Plan:
    mode: "Mode"
    rank: Rank
    layers: tuple[Layer, ...]
    """The layers that are built."""
    seqlens: tuple[int, ...]
    chunk: int | None
    calls: tuple[Call, ...]
    """The built layers' calls in order, without the collectives."""
    live_bytes: tuple[int, ...]
    """For each call, the activations that exist when it returns. Training counts all results of the forward pass."""
    collectives: tuple[Call, ...]
    scales: dict[str, float]
    """For each block name, its count in the whole model over its count in the built layers."""
    built: ResidentMemory
    whole: dict[str, ResidentMemory]
    """What the rank holds with all of the model's layers, by block name."""
    precision: Precision

    def changed(self, **changes: Any) -> "Plan":
        """The plan of the same step with other arguments of `Mode.plan`."""
        own = {name: getattr(self, name) for name in ("rank", "layers", "seqlens", "chunk", "precision")}
        return self.mode.plan(**own | changes)

    @property
    def layout(self) -> Layout:
        """The layout of this rank's caches."""
        return self.mode.layout(self.seqlens).shared_by(self.rank.parallelism.cp)

    def runs(self, call: Call) -> float:
        """How many calls of the whole model's step this call of the plan stands for, as a mean over the stages."""
        return self.scales[call.block] * self.mode.runs(call) / self.rank.parallelism.pp

    def repeats(self, call: Call) -> float:
        """Like `runs`, but a call whose work the replicas split counts only for this rank's share."""
        return self.runs(call) / self.mode.shards(call, self)

    def in_step(self, call: Call, kernels: Iterable[KernelRow]) -> Iterator[tuple[str, float, float]]:
        """Scales the kernels of one call to the whole model's step: each one's name, launches and milliseconds."""
        runs, shards = self.runs(call), self.mode.shards(call, self)
        for kernel in kernels:
            launches = math.ceil(kernel.calls / shards) if shards > 1 and BY_SIZE in kernel.name else kernel.calls
            yield kernel.name, runs * launches, runs / shards * kernel.ms

    def host(self, engine: Engine, kernels: Sequence[Sequence[KernelRow]]) -> Host:
        """The host's work for the step, given the kernels of each of the plan's calls."""
        pairs = zip(self.calls, kernels, strict=True)
        launches = [sum(count for _, count, _ in self.in_step(call, own)) for call, own in pairs]
        return Host(engine.name, engine.host_us, self.mode.host_launches(self, engine, launches))

    @property
    def block_calls(self) -> tuple[Call, ...]:
        """The calls of the forward pass, which come first."""
        return tuple(call for call in self.calls if call.phase == self.mode.phases[0])

    @property
    def swappable_calls(self) -> dict[int, Call]:
        """The calls on which alternative backends can be timed, by position: the forward pass and the optimizer."""
        first = self.mode.phases[0]
        return {at: call for at, call in enumerate(self.calls) if call.phase == first or call.op == "optimizer"}

    @property
    def weight_messages(self) -> dict[str, tuple[int, int]]:
        """For each block name, its count in the whole model and the bytes of all those blocks' weights."""
        built = Counter(name for layer in self.layers for name in layer)
        weighty = ((name, held.weight_bytes) for name, held in self.whole.items() if held.weight_bytes)
        return {name: (round(self.scales[name] * max(1, built[name])), size) for name, size in weighty}

    @property
    def total(self) -> ResidentMemory:
        return ResidentMemory.sum(self.whole.values())
