"""Profiles steps, and sorts their GPU events by the call and the backend that launched them."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.profiler import record_function

from layersim.measure import device as gpu
from layersim.measure.profiling import Action, record, until_complete
from layersim.measure.step.job import Extra, Job
from layersim.measure.step.runners import Answer
from layersim.measure.step.stepper import Marking, Stepper
from layersim.spec.results.step import KernelRow
from layersim.trace.attribute import Event, IncompleteTrace, kernel_ms
from layersim.trace.labels import step_label
from layersim.trace.replay import match_replay
from layersim.trace.timeline import Trace


@dataclass(frozen=True)
class Recorded:
    events: dict[Answer, tuple[Event, ...]]
    unattributed: tuple[Event, ...]
    elapsed_ms: float
    clocks_mhz: dict[Answer | None, float]
    """After each alternative, and under None after the whole step. Empty on a CPU."""

    @property
    def ms(self) -> float:
        return sum(event.ms for events in self.events.values() for event in events)


def record_steps(
    stepper: Stepper, job: Job, kinds: list[Extra], lead_in: Action, replays: tuple[Action, ...] = ()
) -> tuple[Trace, list[Recorded]]:
    """A step for each of `replays`, which must be graphs of the first of `kinds`, and then one for each kind.

    Kinds without alternatives, other than the first, are left out once the job's time for profiling is spent.
    """
    return until_complete(lambda: record_once(stepper, job, kinds, lead_in, replays))


def record_once(
    stepper: Stepper, job: Job, kinds: list[Extra], lead_in: Action, replays: tuple[Action, ...]
) -> tuple[Trace, list[Recorded]]:
    runners: list[Marking] = []

    def work() -> None:
        for replay in replays:
            stepper.wait_until_due()
            with record_function(step_label("graph")):
                replay()
            gpu.launch_clock_probe()
        end = time.perf_counter() + job.pace.profile_s
        for kind in kinds:
            # The profiler slows a launch-bound step, so fewer of them fill the time.
            if runners and not kind.alternatives and time.perf_counter() > end:
                continue
            runners.append(runner := stepper.labelled(kind.alternatives))
            stepper.model.revalue(kind.values)
            stepper.wait_until_due()
            with record_function(step_label(job.plan.mode.name)):
                stepper.step(runner)
            if stepper.on_gpu:
                gpu.launch_clock_probe()
        stepper.model.revalue(job.values)

    stepper.turns.take()
    trace = record(stepper.device, lead_in, work, stepper.turns.leave)
    found = stepper.attributed(trace, runners)
    if [len(step.spans) for step in found[len(replays) :]] != [len(runner.answers) for runner in runners]:
        raise IncompleteTrace("the profiler's trace does not hold the calls that were made; run again")
    found[: len(replays)] = [match_replay(found[len(replays)], step) for step in found[: len(replays)]]
    answers = [runner.answers for runner in (*[runners[0]] * len(replays), *runners)]
    probed = [[*(answer for answer in each if answer[1]), None] for each in answers]
    probes_ms = kernel_ms(trace, gpu.PROBE_KERNEL)
    if stepper.on_gpu and len(probes_ms) != len(gpu.PROBE_CYCLES) * sum(map(len, probed)):
        raise IncompleteTrace("the profiler lost some of the kernels that read the clock; run again")
    clocks_mhz = iter(gpu.probed_clocks_mhz(probes_ms))
    return trace, [
        Recorded(
            {answer: span.events for answer, span in zip(each, step.spans, strict=True)},
            step.unattributed,
            step.elapsed_ms,
            dict(zip(places, clocks_mhz, strict=False)),
        )
        for each, step, places in zip(answers, found, probed, strict=True)
    ]


def per_step(steps: Sequence[Iterable[Event]]) -> tuple[KernelRow, ...]:
    times: dict[str, list[float]] = {}
    for events in steps:
        for event in events:
            times.setdefault(event.name, []).append(event.ms)
    return tuple(KernelRow(name, len(each) / len(steps), sum(each) / len(steps)) for name, each in times.items())
