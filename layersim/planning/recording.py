"""Records a model's calls and sizes by running its real blocks on meta tensors."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layersim.blocks.fp8 import QuantisedMatrix
from layersim.blocks.network import Network
from layersim.ops import COLLECTIVES, Op
from layersim.ops.base import as_tuple
from layersim.planning.plan import ResidentMemory
from layersim.spec.calls import Call

Recording = tuple[Sequence[Call], Sequence[Call], Sequence[int]]
"""A plan's `calls`, `collectives` and `live_bytes`."""


class _LiveStorages:
    """Keeps a running total of the storages that still exist."""

    def __init__(self) -> None:
        self.bytes = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        if (reference := weakref.ref(storage, self._drop)) not in self._sizes:
            self._sizes[reference] = size = storage.nbytes()
            self.bytes += size

    def _drop(self, reference: weakref.ref[torch.UntypedStorage]) -> None:
        self.bytes -= self._sizes.pop(reference, 0)


def record_passes(model: Network, seqlens: tuple[int, ...], chunk: int | None, phase: str) -> Recording:
    calls, collectives, live_bytes = list[Call](), list[Call](), list[int]()
    live = _LiveStorages()

    def record(block: str, op: Op, args: tuple[Any, ...]) -> Any:
        call, result = Call(block, op.name, op.shape(*args), phase, model.context.lane), op.outputs(*args)
        for tensor in as_tuple(result):
            if tensor is not None:
                live.add(tensor.untyped_storage())
        if op.name in COLLECTIVES:
            collectives.append(call)
            return result
        calls.append(call)
        live_bytes.append(live.bytes)
        return result

    model.context.runner = record
    for ids, batch in model.prepare(seqlens, chunk):
        model(ids, batch)
    return calls, collectives, live_bytes


def resident_memory(model: Network) -> dict[str, ResidentMemory]:
    """The weights and caches of the built layers, by block name. A tied weight counts once."""
    found: dict[str, list[ResidentMemory]] = {}
    seen: set[int] = set()
    for part in model.parts():
        weights: list[Tensor] = [weight for weight in part.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, weights))
        held, routed = _sizes([*weights, *part.quantised()]), _sizes(part.routed_weights())
        state, kv = (sum(cache.nbytes for cache in part.caches().get(kind, [])) for kind in ("state", "kv"))
        found.setdefault(part.name, []).append(ResidentMemory(*held, state, kv, *routed))
    return {name: ResidentMemory.sum(parts) for name, parts in found.items()}


def _sizes(weights: Sequence[Tensor | QuantisedMatrix]) -> tuple[int, int]:
    """Their parameters and their bytes."""
    parameters = sum(each.numel() if isinstance(each, Tensor) else each.elements for each in weights)
    return parameters, sum(each.nbytes for each in weights)
