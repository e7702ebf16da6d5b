"""A plan's layers, built on the device and ready to step."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from layersim.blocks.base import BuildContext, Runner
from layersim.blocks.network import Network
from layersim.measure import device as gpu
from layersim.measure.step.job import Job
from layersim.measure.step.runners import AlternativeBackends, Answer, Guarded, Labelled, Plain
from layersim.measure.workers.gpu_sharing import Turns
from layersim.measure.workers.status import announce
from layersim.ops import Op
from layersim.spec.calls import Footprint
from layersim.spec.request.workload import describe_seqlens
from layersim.trace.attribute import Step, attribute
from layersim.trace.timeline import Trace


class Guard(Protocol):
    """What a step that waits for each call finds out."""

    footprints: dict[Answer, Footprint]
    failures: dict[Answer, str]
    peak_bytes: int


class Marking(Protocol):
    """A runner that labels its calls."""

    answers: list[Answer]

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any: ...


class Stepper:
    period_s = 0.0
    """The least time between the starts of two steps."""
    _due_s = 0.0

    def __init__(self, job: Job, turns: Turns | None = None) -> None:
        plan, self.plan, self.turns = job.plan, job.plan, turns or Turns(None)
        self.subject = f"{len(plan.layers)} layers of {plan.rank.subject} on {describe_seqlens(plan.seqlens)}"
        announce(f"building {self.subject}")
        self.choice, self.device, self.on_gpu = job.choice, gpu.torch_device(job.card), not job.card.is_cpu
        self.model = self.build(plan.mode.context(plan.rank, self.device, job.values, plan.precision))
        self.passes = self.model.prepare(plan.seqlens, plan.chunk)

    def build(self, context: BuildContext) -> Network:
        return self.plan.mode.build(context, self.plan.layers).initialise()

    def step(self, runner: Runner) -> None:
        """Starts from the tokens each time. Feeding the output back would collapse it and shift the routing."""
        self.model.context.runner = runner
        for ids, batch in self.passes:
            self.model(ids, batch)

    def guarded_step(self, alternatives: AlternativeBackends) -> Guard:
        guard = Guarded(self.choice, alternatives, self.device)
        self.step(guard)
        return guard

    def plain(self) -> Runner:
        return Plain(self.choice)

    def labelled(self, alternatives: AlternativeBackends) -> Marking:
        return Labelled(self.choice, alternatives, self.device)

    def attributed(self, trace: Trace, runners: Sequence[Marking]) -> list[Step]:
        """The trace's steps. Those that `runners` served have a span for each of their answers."""
        return attribute(trace, "cuda" if self.on_gpu else "cpu")

    def wait_until_due(self) -> None:
        if (early_s := self._due_s - time.perf_counter()) > 0:
            time.sleep(early_s)
        self._due_s = max(self._due_s, time.perf_counter() - self.period_s / 2) + self.period_s

    def loop(self, seconds: float, replay: Callable[[], None] | None = None) -> int:
        """At least one step. Keeps one queued behind the running one, and returns their number."""
        step, queued = replay or partial(self.step, self.plain()), deque[torch.cuda.Event]()
        steps, end = 0, time.perf_counter() + seconds
        while not steps or time.perf_counter() < end:
            self.wait_until_due()
            step()
            steps += 1
            if self.on_gpu:
                queued.append(torch.cuda.current_stream().record_event())
                if len(queued) > 1:
                    queued.popleft().synchronize()
        return steps
