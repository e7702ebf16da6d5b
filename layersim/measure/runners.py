"""Three ways to answer a model's calls with the chosen backends."""

from typing import Any

import torch
from torch.profiler import record_function

from layersim.backends import find_backend
from layersim.backends.selection import Choice
from layersim.measure.device import synchronize
from layersim.measure.status import announce
from layersim.measure.worker import WorkerFault
from layersim.ops import COLLECTIVES, Op
from layersim.trace.labels import op_label


class Plain:
    """Adds nothing, for the loop that brings the card to a steady state."""

    def __init__(self, choice: Choice) -> None:
        self.backends = {site: find_backend(site[1], name) for site, name in choice.items()}

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return op.reference(*args) if op.name in COLLECTIVES else self.answer(block, op, args)

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return self.backends[block, op.name].run(*args)


class Labelled(Plain):
    """Marks each call for the profiler."""

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        with record_function(op_label(block, op.name)):
            return self.backends[block, op.name].run(*args)


class Guarded(Plain):
    """Waits for each call, so that a fault, a hang or a NaN is pinned on the call that caused it."""

    def __init__(self, choice: Choice, device: torch.device) -> None:
        super().__init__(choice)
        self.device = device

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        backend = self.backends[block, op.name]
        what = f"{op.name} backend {backend.name} at {op.shape(*args)}"
        announce(f"compiling and running {what}")
        result = backend.run(*args)
        synchronize(self.device)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if tensor is not None and not tensor.sum().isfinite():
                raise WorkerFault(f"{what} gave values that are not finite, so its time would mean nothing")
        return result


class Metered(Plain):
    """Notes the GPU memory that each call takes beyond its results."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self.scratch_bytes: list[int] = []
        self.peak_bytes = 0

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = super().answer(block, op, args)
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        self.scratch_bytes.append(allocated["peak"] - allocated["current"])
        self.peak_bytes = max(self.peak_bytes, allocated["peak"])
        return result
