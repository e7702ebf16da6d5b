"""A plan's layers, built on the device and ready to step."""

import time
from collections import deque

import torch

from layersim.blocks.base import Runner, Site
from layersim.blocks.model import build
from layersim.measure import device as gpu
from layersim.measure.job import Job
from layersim.measure.runners import Guarded, Plain, Shadows
from layersim.measure.status import announce
from layersim.measure.turns import Turns
from layersim.spec.workload import describe_seqlens


class Stepper:
    def __init__(self, job: Job, turns: Turns | None = None) -> None:
        plan, self.turns = job.plan, turns or Turns(None)
        model = f"{plan.rank.config.name} at TP {plan.rank.tp}"
        self.subject = f"{len(plan.layers)} layers of {model} on {describe_seqlens(plan.seqlens)}"
        announce(f"building {self.subject}")
        self.choice, self.device, self.on_gpu = job.choice, gpu.torch_device(job.card), not job.card.is_cpu
        site = Site(plan.rank, self.device, torch.bfloat16, job.values, precision=plan.precision)
        self.model = build(site, plan.block_names).initialise()
        self.passes = self.model.prepare(plan.seqlens, plan.chunk)

    def step(self, runner: Runner) -> None:
        """Starts from the tokens each time. Feeding the output back would collapse it and shift the routing."""
        self.model.site.runner = runner
        for ids, batch in self.passes:
            self.model(ids, batch)

    def guarded_step(self, shadows: Shadows) -> Guarded:
        guard = Guarded(self.choice, shadows, self.device)
        self.step(guard)
        return guard

    def loop(self, seconds: float) -> int:
        """At least one step. Keeps one queued behind the running one, and returns their number."""
        runner, queued = Plain(self.choice), deque[torch.cuda.Event]()
        steps, end = 0, time.perf_counter() + seconds
        while not steps or time.perf_counter() < end:
            self.step(runner)
            steps += 1
            if self.on_gpu:
                queued.append(torch.cuda.current_stream().record_event())
                if len(queued) > 1:
                    queued.popleft().synchronize()
        return steps
