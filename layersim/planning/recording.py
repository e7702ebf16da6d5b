"""Records a model's calls and sizes by running its real blocks on meta tensors."""

import weakref
from typing import Any

import torch
from torch import Tensor

from layersim.blocks.network import Network
from layersim.ops import COLLECTIVES, Op
from layersim.planning.plan import ResidentMemory
from layersim.spec.calls import Call


class Recorder:
    """A runner that notes each call, and answers it with tensors that have no values."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.collectives: list[Call] = []
        self.live_bytes: list[int] = []
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        call, result = Call(block, op.name, op.shape(*args)), op.outputs(*args)
        if op.name in COLLECTIVES:
            self.collectives.append(call)
            return result
        results = result if isinstance(result, tuple) else (result,)
        self._storages.update(tensor.untyped_storage() for tensor in results if tensor is not None)
        self.calls.append(call)
        self.live_bytes.append(sum(map(torch.UntypedStorage.nbytes, self._storages)))
        return result


def resident_memory(model: Network) -> dict[str, ResidentMemory]:
    """By block name."""

    def size(tensors: list[Tensor]) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    found: dict[str, list[ResidentMemory]] = {}
    seen: set[int] = set()
    for part in model.parts():
        weights: list[Tensor] = [weight for weight in part.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, weights))
        weights += [matrix.values for matrix in part.quantised()]
        weight_bytes = size([*weights, *(matrix.scales for matrix in part.quantised())])
        state, kv = (size(part.caches().get(kind, [])) for kind in ("state", "kv"))
        found.setdefault(part.name, []).append(ResidentMemory(sum(w.numel() for w in weights), weight_bytes, state, kv))
    return {name: ResidentMemory.sum(parts) for name, parts in found.items()}
