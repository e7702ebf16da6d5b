"""Ways to answer a model's calls with the chosen backends."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from layersim.backends import Backend, find_backend
from layersim.backends.selection import Choice
from layersim.measure.device import flush_l2, launch_clock_probe, synchronize
from layersim.measure.workers.faults import WorkerFault, explain
from layersim.measure.workers.status import announce
from layersim.ops import COLLECTIVES, Op
from layersim.ops.quantize import E4M3
from layersim.spec.calls import Footprint
from layersim.trace.labels import op_label

AlternativeBackends = Mapping[int, tuple[str, ...]]
"""For some calls of a step, by position, other backends that answer the same call on copies of its inputs."""
Answer = tuple[int, str | None]
"""A call's position in the step, with an alternative's name or None for the chosen backend."""


class Plain:
    """Adds nothing, for the loop that brings the card to a steady state."""

    def __init__(self, choice: Choice) -> None:
        self.backends = {site: find_backend(site[1], name) for site, name in choice.items()}

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return op.reference(*args) if op.name in COLLECTIVES else self.answer(block, op, args)

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return self.backends[block, op.name].run(*args)


class _OneStep(Plain):
    """Serves a single step, and runs each call's alternatives before the call."""

    def __init__(self, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(choice)
        self.alternatives, self.device, self.position = alternatives, device, 0

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        for name in self.alternatives.get(self.position, ()):
            if op.reads_weights:  # or each alternative would leave them in the cache for the next
                flush_l2(self.device)
            self.run((self.position, name), find_backend(op.name, name), block, op, copies(op, args))
        self.position += 1
        return self.run((self.position - 1, None), self.backends[block, op.name], block, op, args)

    def run(self, answer: Answer, backend: Backend, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError


def copies(op: Op, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Activations are copied even if only read: that leaves them in the L2 cache, as their producer did."""
    return tuple(
        arg.new_empty_strided(arg.shape, arg.stride()).copy_(arg)
        if isinstance(arg, Tensor) and not isinstance(arg, torch.nn.Parameter) and position not in op.tables
        else arg
        for position, arg in enumerate(args)
    )


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor.bfloat16() if tensor.dtype == E4M3 else tensor).sum().isfinite())


class Labelled(_OneStep):
    """Marks each call for the profiler. `answers` lists them in the order of the labels."""

    def __init__(self, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(choice, alternatives, device)
        self.answers: list[Answer] = []

    def run(self, answer: Answer, backend: Backend, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        self.answers.append(answer)
        with record_function(op_label(block, op.family)):
            result = backend.run(*args)
        if answer[1] and self.device.type == "cuda":
            launch_clock_probe()
        return result


class Guarded(_OneStep):
    """Waits for each call, so that a fault, a hang or a NaN is pinned on the call that caused it."""

    def __init__(self, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(choice, alternatives, device)
        self.footprints: dict[Answer, Footprint] = {}
        """The GPU memory that each call took beyond its results."""
        self.peak_bytes = 0
        self.failures: dict[Answer, str] = {}
        """AlternativeBackends that failed without harming the step."""

    def run(self, answer: Answer, backend: Backend, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        what = f"{op.name} backend {backend.name} at {op.shape(*args)}"
        announce(f"compiling and running {what}")
        try:
            result = self._metered(answer, backend, args)
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if tensor is not None and not is_finite(tensor):
                    raise WorkerFault(f"{what} gave values that are not finite, so its time would mean nothing")
        except Exception as error:
            if answer[1] is None:
                raise
            synchronize(self.device)
            self.failures[answer] = str(explain(error))
            return None
        return result

    def _metered(self, answer: Answer, backend: Backend, args: tuple[Any, ...]) -> Any:
        if self.device.type != "cuda":
            return backend.run(*args)
        torch.cuda.reset_peak_memory_stats()
        result = backend.run(*args)
        torch.cuda.synchronize()
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        self.footprints[answer] = Footprint(allocated["peak"] - allocated["current"])
        self.peak_bytes = max(self.peak_bytes, allocated["peak"])
        return result
