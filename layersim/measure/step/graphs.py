"""A step as one CUDA graph."""

import time
from collections.abc import Callable

import torch

from layersim.measure.step.stepper import Stepper
from layersim.measure.workers.status import announce


def capture(stepper: Stepper) -> Callable[[], None]:
    """Returns what replays it. The step must have run before, so that nothing is compiled or tuned here."""
    announce(f"capturing a CUDA graph of {stepper.subject}")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stepper.step(stepper.plain())
    return graph.replay


def replay_ms(replay: Callable[[], None], seconds: float) -> float:
    """The median wall time, from launch to finish, of replays that follow one another for this long."""
    times_ms: list[float] = []
    torch.cuda.synchronize()
    while len(times_ms) < 3 or sum(times_ms) < 1e3 * seconds:
        start = time.perf_counter()
        replay()
        torch.cuda.synchronize()
        times_ms.append(1e3 * (time.perf_counter() - start))
    return sorted(times_ms)[len(times_ms) // 2]
