"""Measures tensor memory, from the allocator on a GPU and by following storages elsewhere.

A meter's `read` returns the bytes held now and the most since the last reading. Only differences mean anything.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Allocator:
    def read(self) -> tuple[int, int]:
        torch.cuda.synchronize()
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        torch.cuda.reset_peak_memory_stats()
        return allocated["current"], allocated["peak"]


class _Storages(TorchDispatchMode):
    """Sees only what ATen operations return, and so misses their inner buffers and those of compiled code."""

    def __init__(self) -> None:
        super().__init__()
        self._held = self._most = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size_bytes: int) -> None:
        self._held += size_bytes
        self._most = max(self._most, self._held)

    def read(self) -> tuple[int, int]:
        found, self._most = (self._held, self._most), self._held
        return found


def storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)}


def metering(device: torch.device) -> AbstractContextManager[_Allocator | _Storages]:
    return nullcontext(_Allocator()) if device.type == "cuda" else _Storages()
