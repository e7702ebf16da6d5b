"""Times every call of a step inside the real layers, under sustained load. Runs in a worker."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import record_function

from layersim.backends import find_backend
from layersim.backends.selection import Choice
from layersim.blocks.base import Runner, Site
from layersim.blocks.model import Model
from layersim.blocks.plan import Plan
from layersim.measure import device as gpu
from layersim.measure.profiling import record, require_kernels
from layersim.measure.runners import Guarded, Labelled, Metered, Plain
from layersim.measure.status import announce
from layersim.spec.cards import Card
from layersim.spec.result import KernelRow, Load
from layersim.spec.values import Values
from layersim.spec.workload import describe_seqlens
from layersim.trace.attribute import Event, IncompleteTrace, Step, attribute, kernel_ms
from layersim.trace.export import write_trace
from layersim.trace.labels import step_label

ATTEMPTS = 3


@dataclass(frozen=True)
class Pace:
    settle_s: float = 1.0
    """How long the step loops before it is profiled: the power limit takes this long to set the clock."""
    profile_s: float = 0.2
    most_calls: int = 1000
    """Bounds the profiled steps, since reading a trace takes longer than recording it."""


@dataclass(frozen=True)
class Job:
    plan: Plan
    values: Values
    card: Card
    choice: Choice
    riders: tuple[Choice, ...] = ()
    """Other choices, each timed for one step between steps of the first, and so under its load."""
    trace: Path | None = None
    pace: Pace = Pace()


@dataclass(frozen=True)
class Timing:
    kernels: tuple[tuple[KernelRow, ...], ...]
    """For each call of the plan, its kernels in one step."""
    unattributed: tuple[KernelRow, ...]
    scratch_bytes: tuple[int, ...]
    load: Load

    @property
    def calls_ms(self) -> list[float]:
        return [sum(kernel.ms for kernel in kernels) for kernels in self.kernels]


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    riders: tuple[Timing, ...]
    wall_ms: float
    activation_bytes: int | None
    allocated_bytes: int | None


class _Stepper:
    def __init__(self, plan: Plan, values: Values, card: Card) -> None:
        model = f"{plan.rank.config.name} at TP {plan.rank.tp}"
        self.subject = f"{len(plan.layers)} layers of {model} on {describe_seqlens(plan.seqlens)}"
        announce(f"building {self.subject}")
        self.device = gpu.torch_device(card)
        self.model = Model(Site(plan.rank, self.device, torch.bfloat16, values), plan.block_names).initialise()
        self.passes = self.model.prepare(plan.seqlens, plan.chunk)

    def step(self, runner: Runner) -> None:
        """Starts from the tokens each time. Feeding the output back would collapse it and shift the routing."""
        self.model.site.runner = runner
        for ids, batch in self.passes:
            self.model(ids, batch)

    def loop(self, runner: Runner, seconds: float) -> int:
        """Keeps one step queued behind the running one, and returns the number of steps."""
        queued: deque[torch.cuda.Event] = deque()
        steps, end = 0, time.perf_counter() + seconds
        while not steps or time.perf_counter() < end:
            self.step(runner)
            steps += 1
            if self.device.type == "cuda":
                queued.append(torch.cuda.current_stream().record_event())
                if len(queued) > 1:
                    queued.popleft().synchronize()
        return steps


def warm(plan: Plan, values: Values, card: Card, choice: Choice) -> None:
    """Runs a step once, which fills the libraries' compile caches."""
    stepper = _Stepper(plan, values, card)
    stepper.step(Guarded(choice, stepper.device))


def measure(job: Job) -> Measurement:
    stepper, choices = _Stepper(job.plan, job.values, job.card), (job.choice, *job.riders)
    on_gpu = not job.card.is_cpu
    for choice in choices:
        stepper.step(Guarded(choice, stepper.device))
    backends = ", ".join(sorted({f"{op}={name}" for (_, op), name in job.choice.items() if name != "torch"}))
    announce(f"timing {stepper.subject} with {backends or 'torch'}")
    meters = [Metered(choice) for choice in choices]
    resting_bytes = torch.cuda.memory_allocated() if on_gpu else 0
    for meter in meters if on_gpu else ():
        stepper.step(meter)

    plain, start = Plain(job.choice), time.perf_counter()
    count = stepper.loop(plain, job.pace.settle_s / 2 if on_gpu else 0)
    gpu.synchronize(stepper.device)
    wall_s = (time.perf_counter() - start) / count
    repeats = max(1, min(math.ceil(job.pace.profile_s / wall_s), job.pace.most_calls // len(job.plan.calls)))
    order = [0] * repeats + [index for rider in range(1, len(choices)) for index in (0, rider)]
    steps, clocks_mhz, power_w = _retrying(lambda: _profile(stepper, job, order))

    def timing(index: int, places: list[int]) -> Timing:
        clock_mhz = statistics.fmean(clocks_mhz[place] for place in places) if clocks_mhz else None
        chosen = [steps[place] for place in places]
        kernels = tuple(
            _per_step((step.spans[call].events for step in chosen), len(chosen)) for call in range(len(job.plan.calls))
        )
        for call, launched in zip(job.plan.calls, kernels if on_gpu else (), strict=False):
            require_kernels(find_backend(call.op, choices[index][call.block, call.op]), (k.name for k in launched))
        unattributed = _per_step((step.unattributed for step in chosen), len(chosen))
        return Timing(kernels, unattributed, tuple(meters[index].scratch_bytes), Load(clock_mhz, power_w))

    return Measurement(
        timing=timing(0, list(range(repeats))),
        riders=tuple(timing(rider, [order.index(rider)]) for rider in range(1, len(choices))),
        wall_ms=wall_s * 1e3,
        activation_bytes=meters[0].peak_bytes - resting_bytes if on_gpu else None,
        allocated_bytes=meters[0].peak_bytes if on_gpu else None,
    )


Profile = tuple[list[Step], list[float], float | None]


def _retrying(profile: Callable[[], Profile]) -> Profile:
    """The profiler now and then drops events."""
    for _ in range(ATTEMPTS - 1):
        try:
            return profile()
        except IncompleteTrace:
            continue
    return profile()


def _profile(stepper: _Stepper, job: Job, order: list[int]) -> Profile:
    """The steps in `order`, the clock after each, and the power before the first."""
    on_gpu = not job.card.is_cpu
    runners = [Labelled(choice) for choice in (job.choice, *job.riders)]
    power_w = None

    def lead_in() -> None:
        nonlocal power_w
        if on_gpu:
            stepper.loop(Plain(job.choice), job.pace.settle_s / 2)
            power_w = gpu.power_w()

    def work() -> None:
        for index in order:
            with record_function(step_label("prefill")):
                stepper.step(runners[index])
            if on_gpu:
                gpu.launch_clock_probe()

    trace = record(stepper.device, lead_in, work)
    steps = attribute(trace, "cuda" if on_gpu else "cpu")
    clocks_mhz = gpu.probed_clocks_mhz(kernel_ms(trace, gpu.PROBE_KERNEL))
    expected = [(call.block, call.op) for call in job.plan.calls]
    if len(steps) != len(order) or any([(s.block, s.op) for s in step.spans] != expected for step in steps):
        raise IncompleteTrace("the profiler's trace does not hold the calls that were made")
    if job.trace:
        write_trace(trace, job.trace, f"{job.plan.rank.config.name}-tp{job.plan.rank.tp}")
    return steps, clocks_mhz if len(clocks_mhz) == len(steps) else [], power_w


def _per_step(steps: Iterable[Iterable[Event]], count: int) -> tuple[KernelRow, ...]:
    times: dict[str, list[float]] = {}
    for events in steps:
        for event in events:
            times.setdefault(event.name, []).append(event.ms)
    return tuple(KernelRow(name, len(each) / count, sum(each) / count) for name, each in times.items())
