"""Profiles a step under the load that it would put on the card for as long as it ran."""

import time
from dataclasses import dataclass

import torch

from layersim.measure import device as gpu
from layersim.measure import graphs
from layersim.measure.faults import NotCapturable, NotReplayable
from layersim.measure.job import Extra, Job
from layersim.measure.recording import Recorded, record_steps
from layersim.measure.stepper import Stepper
from layersim.spec.errors import LayersimError
from layersim.trace.labels import step_label
from layersim.trace.timeline import Trace

REPLAYS = 3
ATTEMPTS = 2
GAPS = 1.05
"""Elapsed over busy time, for kernels that run back to back."""
DENSE_CALL_MS = (0.13, 0.6)
"""Mean roofline times of a call between which a fast host keeps the GPU busy and a slow or profiled one does not."""
HEADROOM = 2
"""A host that launches a step this much faster than the GPU runs it stays ahead under the profiler."""
UNDERLOADED = (
    "the GPU waited for the host while the step was profiled but not before, so it ran cooler and the time may be "
    "a few percent low"
)
REPLAYED = "timed in a CUDA graph, because this host may not launch the step fast enough to keep the GPU at full load"


@dataclass(frozen=True)
class Profiled:
    trace: Trace
    usual: list[Recorded]
    extras: list[Recorded]
    power_w: float | None
    graph_ms: float | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def profile_steps(stepper: Stepper, job: Job, extras: list[Extra], wall_s: float) -> Profiled:
    """`wall_s` is the time of an eager step, which has just been looped."""
    if stepper.on_gpu and job.plan.graphed:
        return _graphed(stepper, job, extras)
    repeats = job.profiled_steps(wall_s)
    if not (job.may_replay and not extras and is_dense(job) and _host_is_marginal(stepper, wall_s)):
        return _eager(stepper, job, extras, repeats, wall_s)
    try:
        return _replayed(stepper, job, repeats)
    except NotCapturable:
        raise
    except (LayersimError, torch.OutOfMemoryError) as error:
        raise NotReplayable(str(error)) from None


def is_dense(job: Job) -> bool:
    """Told from the plan and not from a clock, so that repeats never fall on different sides."""
    if job.card.is_cpu or job.plan.training:
        return False
    return DENSE_CALL_MS[0] < job.call_ms < DENSE_CALL_MS[1]


def _host_is_marginal(stepper: Stepper, wall_s: float) -> bool:
    """False too for a step that waits for the GPU, since no graph can hold that."""
    start = time.perf_counter()
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.step(stepper.plain())
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return HEADROOM * (time.perf_counter() - start) > wall_s


def _eager(stepper: Stepper, job: Job, extras: list[Extra], repeats: int, wall_s: float) -> Profiled:
    power_w = None

    def lead_in() -> None:
        nonlocal power_w
        if stepper.on_gpu and job.pace.settle_s:
            stepper.loop(job.pace.settle_s / 2)
            power_w = gpu.power_w()

    for _ in range(ATTEMPTS):
        trace, steps = record_steps(stepper, job, [Extra(job.values, {})] * repeats + extras, lead_in)
        own = steps[: len(steps) - len(extras)]
        usual = usual_eager(job, own)
        waited = not (back_to_back(own) and back_to_back(usual))
        underloaded = stepper.on_gpu and waited and wall_s * 1e3 <= GAPS * usual[0].ms
        if extras or not underloaded:
            break
    return Profiled(trace, usual, steps[len(own) :], power_w, warnings=(UNDERLOADED,) * underloaded)


def _graphed(stepper: Stepper, job: Job, extras: list[Extra]) -> Profiled:
    """A robot model, which is served as a graph."""
    replay = graphs.capture(stepper)
    graph_ms, power_w = graphs.replay_ms(replay, job.pace.settle_s), gpu.power_w()
    trace, steps = record_steps(stepper, job, [Extra(job.values, {}), *extras], replay, (replay,) * REPLAYS)
    return Profiled(trace, usual_steps(steps[:REPLAYS]), steps[REPLAYS + 1 :], power_w, graph_ms)


def _replayed(stepper: Stepper, job: Job, repeats: int) -> Profiled:
    """The trace keeps only the eager step, which has the labels."""
    power_w = None
    try:
        replay = graphs.capture(stepper)
    except Exception as error:
        raise NotCapturable(str(error)) from None

    def lead_in() -> None:
        nonlocal power_w
        graphs.replay_ms(replay, job.pace.settle_s)
        power_w = gpu.power_w()

    trace, steps = record_steps(stepper, job, [Extra(job.values, {})], lead_in, (replay,) * repeats)
    eager = [record for record in trace["traceEvents"] if record.get("name") != step_label("graph")]
    return Profiled({**trace, "traceEvents": eager}, usual_replays(steps[:repeats]), [], power_w, notes=(REPLAYED,))


def back_to_back(steps: list[Recorded]) -> list[Recorded]:
    """The steps that never waited for the host, if there are enough of them to stand for a sustained load."""
    unbroken = [step for step in steps if step.elapsed_ms <= GAPS * step.ms]
    return unbroken if 3 * len(unbroken) >= len(steps) else []


def usual_steps(steps: list[Recorded]) -> list[Recorded]:
    """The middle third by time.

    At its power limit a card holds one clock, but about once a second drops far below it for a moment, and
    whenever the host stalls it rises above it. A mean would depend on which of these the profile caught.
    """
    ranked = sorted(back_to_back(steps) or steps, key=lambda step: step.ms)
    return ranked[len(ranked) // 3 : len(ranked) - len(ranked) // 3]


def usual_eager(job: Job, steps: list[Recorded]) -> list[Recorded]:
    """A step too light for a graph may have no gaps only while a dip slows it, so there gaps must not decide."""
    light = job.outlasts_dips and job.call_ms <= DENSE_CALL_MS[0]
    return usual_replays(steps) if light else usual_steps(steps)


def usual_replays(steps: list[Recorded]) -> list[Recorded]:
    """The third that ends at the median, whatever the gaps, since a dip in the clock can last half the profile."""
    ranked = sorted(steps, key=lambda step: step.ms)
    return ranked[len(ranked) // 6 : (len(ranked) + 1) // 2]
