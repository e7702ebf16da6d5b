"""Profiles a step under the load that it would put on the card if the engine ran it again and again."""

import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median_high

import torch

from layersim.measure import device as gpu
from layersim.measure.profiling import Action, mean_kernels
from layersim.measure.step.job import Job, StepSettings
from layersim.measure.step.recording import RecordedStep, record_steps
from layersim.measure.step.stepper import Stepper
from layersim.measure.workers.faults import NotCapturable, NotReplayable
from layersim.measure.workers.status import announce
from layersim.spec.errors import LayersimError
from layersim.trace.labels import step_label
from layersim.trace.timeline import Trace

REPLAYS = 3
COOL_PERIOD = 2
"""The GPU keeps its full clock if the time between steps is this many times its busy time."""
HEADROOM = 2
"""A host that launches a step this much faster than it is due stays ahead under the profiler."""
LATE = 1.15
"""A step that takes this much longer than it should has let the GPU cool."""
UNDERLOADED = (
    "this machine launched the step more slowly than the engine would, so the GPU ran cooler and its time may be "
    "a few percent low"
)
REPLAYED = "timed in a CUDA graph, because this machine may launch the step more slowly than the engine would"


@dataclass(frozen=True)
class Profiled:
    trace: Trace
    steps: list[RecordedStep]
    """The steps whose mean is the result."""
    extra_steps: list[RecordedStep]
    period_s: float
    """The time from the start of one step to the start of the next."""
    long_run: bool = False
    graph_ms: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def profile_steps(stepper: Stepper, job: Job, extras: list[StepSettings], wall_s: float) -> Profiled:
    """`wall_s` is the time of an eager step on this machine."""
    if stepper.on_gpu and job.plan.mode.graphed:
        return _graphed(stepper, job, extras, wall_s)
    if not (stepper.on_gpu and job.engine):
        return _eager(stepper, job, extras, wall_s)
    busy_s, period_s = _busy_and_period_s(stepper, job)
    stepper.period_s = min(period_s, COOL_PERIOD * busy_s)
    due_s = max(stepper.period_s, busy_s)
    if extras or period_s >= COOL_PERIOD * busy_s:
        return _eager(stepper, job, extras, max(due_s, wall_s))
    job = job.under_load()
    if job.may_replay and _host_is_marginal(stepper, due_s):
        try:
            return _replayed(stepper, job, due_s)
        except NotCapturable:
            raise
        except (LayersimError, torch.OutOfMemoryError) as error:
            raise NotReplayable(str(error)) from None
    found = _eager(stepper, job, extras, max(due_s, wall_s))
    late = fmean(step.elapsed_ms / max(step.ms, 1e3 * stepper.period_s) for step in found.steps) > LATE
    return replace(found, warnings=(UNDERLOADED,) * (late and job.can_throttle))


def counted_steps(job: Job, steps: list[RecordedStep]) -> list[RecordedStep]:
    """All steps of a long run, so that the clock's dips count in their true proportion. Otherwise the middle third."""
    if job.pace.long_run:
        return steps
    return sorted(steps, key=lambda step: step.ms)[len(steps) // 3 : len(steps) - len(steps) // 3]


def _busy_and_period_s(stepper: Stepper, job: Job) -> tuple[float, float]:
    """The GPU's time for the built layers, and their share of the time between two of the engine's steps."""
    assert job.engine
    _, (step,) = record_steps(stepper, job, [StepSettings(job.values)], lambda: None)
    plan, kernels = job.plan, [mean_kernels([events]) for events in step.events.values()]
    whole_ms = sum(plan.repeats(call) * k.ms for call, own in zip(plan.calls, kernels, strict=True) for k in own)
    period_ms = job.engine.period_ms(whole_ms, plan.host(job.engine, kernels).ms)
    return step.ms / 1e3, period_ms * step.ms / whole_ms / 1e3


def _host_is_marginal(stepper: Stepper, due_s: float) -> bool:
    """Whether this host could fall behind. It is False for a step that waits for the GPU, which no graph can hold."""
    start = time.perf_counter()
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.step(stepper.plain())
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return HEADROOM * (time.perf_counter() - start) > due_s


def _eager(stepper: Stepper, job: Job, extras: list[StepSettings], period_s: float) -> Profiled:
    def lead_in() -> None:
        if stepper.on_gpu and job.pace.settle_s:
            stepper.bring_under_load(job.pace.settle_s * (1 if job.engine else 0.5))

    trace, steps = record_steps(
        stepper, job, [StepSettings(job.values)] * job.profiled_steps(period_s) + extras, lead_in
    )
    own = steps[: len(steps) - len(extras)]
    return Profiled(trace, counted_steps(job, own), steps[len(own) :], period_s, job.pace.long_run)


def _graphed(stepper: Stepper, job: Job, extras: list[StepSettings], wall_s: float) -> Profiled:
    """Profiles a step that is deployed as one CUDA graph, and takes the median wall time of its replays."""
    replay, times_ms = _capture(stepper), list[float]()
    torch.cuda.synchronize()
    while len(times_ms) < 3 or sum(times_ms) < 1e3 * job.pace.settle_s:
        start = time.perf_counter()
        replay()
        torch.cuda.synchronize()
        times_ms.append(1e3 * (time.perf_counter() - start))
    graph_ms, stepper.power_w = median_high(times_ms), gpu.power_w()
    trace, steps = record_steps(stepper, job, [StepSettings(job.values), *extras], replay, (replay,) * REPLAYS)
    return Profiled(trace, counted_steps(job, steps[:REPLAYS]), steps[REPLAYS + 1 :], wall_s, graph_ms=graph_ms)


def _replayed(stepper: Stepper, job: Job, period_s: float) -> Profiled:
    """Profiles an eager step by replaying a CUDA graph of it. The trace keeps one eager step, which has the labels."""
    repeats = job.profiled_steps(period_s)
    try:
        replay = _capture(stepper)
    except Exception as error:
        raise NotCapturable(str(error)) from None
    lead_in = partial(stepper.bring_under_load, job.pace.settle_s, replay)
    trace, steps = record_steps(stepper, job, [StepSettings(job.values)], lead_in, (replay,) * repeats)
    eager = {**trace, "traceEvents": [each for each in trace["traceEvents"] if each.get("name") != step_label("graph")]}
    return Profiled(eager, counted_steps(job, steps[:repeats]), [], period_s, job.pace.long_run, notes=(REPLAYED,))


def _capture(stepper: Stepper) -> Action:
    """Returns the graph's replay. The step must have run before, so that nothing is compiled or tuned here."""
    announce(f"capturing a CUDA graph of {stepper.subject}")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stepper.step(stepper.plain())
    return graph.replay
