"""The sentences about a step that the terminal and the pages share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from layersim.report.modes import Facts, Runs, mode_report
from layersim.report.text import counted, format_gib, format_ms, gpu_name, grouped
from layersim.spec.results.step import Host, Load, Ranks, Result, WhatIf

NOTABLE_SHARE = 0.02
SPEEDUP_EPSILON = 0.001
"""Speedups that differ by less than this are equal in the digits that a report shows."""
HIDES_ANY = "which would hide the gain of a faster kernel"
UNCERTAIN = {
    "extrapolated": "extrapolated from other shapes",
    "projected": "projected from the H200's samples, because the H100 has none of its own there",
}
"""The less certain sources of a time, which every report marks and explains."""
MARKS = {"extrapolated": "~", "projected": "^"}


def describe_origin(result: Result) -> str:
    return f"{'estimated for' if result.source == 'estimated' else 'measured on'} {gpu_name(result.gpu)}"


def describe_step(result: Result) -> str:
    """The headline: the step's time, the GPU's time, and which side bounds the step."""
    step, busy = format_ms(result.step_ms), format_ms(result.total_ms)
    noun, device = mode_report(result).noun, "CPU" if result.gpu == "cpu" else "GPU"
    gpu_time = f"{device} is busy for {busy} ms, {describe_origin(result)}"
    if not result.host:
        return f"The {gpu_time}"
    return f"The {noun} takes {step} ms, bound by the {'host' if result.host_bound else device}; the {gpu_time}"


def headline_facts(result: Result) -> Facts:
    if what_if := result.what_if:
        step = f" and {what_if.step_speedup:.3f}x on the step" if what_if.step_speedup else ""
        gpu = f"{what_if.speedup:.3f}x on the GPU's time (from {format_ms(what_if.baseline_total_ms)} ms)"
        yield "what if", f"{describe_gains(what_if)}: upper bound of {gpu}{step}"
    if rate := mode_report(result).rate():
        yield "rate", rate
    if not (host := result.host):
        yield "host", "not in this saved result; the step takes longer if it waits for the host"
    elif result.gpu != "cpu" or host.ms:
        launches = (
            f"{host.launches:,.0f} launches outside CUDA graphs" if host.launch_us else "everything in CUDA graphs"
        )
        yield "host", f"{format_ms(host.ms)} ms: {describe_host(host)}, with {launches}"
    yield "memory", _memory(result)


def other_facts(result: Result) -> Facts:
    mode = mode_report(result)
    yield "compute", _compute(result)
    if any(row.collective for row in result.ops):
        source = "measured between the ranks, without waiting" if result.ranks else "estimated from link tables"
        yield "comm", f"{format_ms(result.comm_ms)} ms {source}{mode.comm_remark}"
    if result.ranks:
        yield "ranks", _ranks(result.ranks)
    yield from mode.facts()
    if result.wall_ms is not None:
        launches = "" if result.gpu == "cpu" else f", {counted(result.launches, 'launch', 'launches')}"
        yield "eager", f"{format_ms(result.wall_ms)} ms wall{mode.eager_remark} in layersim's own Python{launches}"
    setup = {"preset": result.preset, "gates": result.gates, "routing": result.routing}
    yield "setup", ", ".join(f"{name} {value}" for name, value in setup.items() if value)


def _memory(result: Result) -> str:
    memory = result.memory_gib
    verdict = {True: ", fits", False: ", DOES NOT FIT", None: ""}[result.fits]
    if result.host and result.budget_gib is not None:
        verdict += f" {result.host.engine}'s budget of {format_gib(result.budget_gib)} GiB"
    parts = {"weights": memory.weights, **mode_report(result).memory_gib(), "activations": memory.activations}
    detail = ", ".join(f"{name} {format_gib(gib)}" for name, gib in parts.items())
    return f"{format_gib(memory.peak)} GiB peak per rank{verdict}: {detail}"


def _compute(result: Result) -> str:
    text = f"{format_ms(result.compute_ms)} ms {result.source}"
    if result.compute_range_ms:
        text += " (range {} to {})".format(*map(format_ms, result.compute_range_ms))
    if result.source == "estimated":
        return f"{text} from stored measurements; nothing was run"
    if result.layers_built < result.layers:
        text += f": {result.layers_built} of {result.layers} layers run and scaled"
    else:
        text += f": all {result.layers} layers run" if result.layers > 1 else ": its one layer run"
    readings = describe_load(result.load)
    return f"{text} ({readings})" if readings else text


def _ranks(ranks: Ranks) -> str:
    if len(ranks.compute_ms) < 2:
        return "1, under torchrun"
    low, high, waiting = map(format_ms, (min(ranks.compute_ms), max(ranks.compute_ms), ranks.waiting_ms))
    return (
        f"{len(ranks.compute_ms)} ran, with {low} to {high} ms of compute; this is the slowest, rank {ranks.slowest}, "
        f"which also waited {waiting} ms for others"
    )


def describe_host(host: Host) -> str:
    return f"{host.engine} at --host-us {host.launch_us:g}"


def describe_load(load: Load) -> str:
    readings = {"MHz": load.clock_mhz, "W": load.power_w}
    return ", ".join(f"{value:,.0f} {unit}" for unit, value in readings.items() if value)


def describe_gains(what_if: WhatIf) -> str:
    return ", ".join(f"{op}={gain}" for op, gain in what_if.ops.items())


def describe_versions(versions: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions)


def hidden_part(speedup: float | None, step_speedup: float | None) -> str | None:
    """How much of the GPU's gain the host hides: `all`, `part`, or None if the step gains as much."""
    if not speedup or not step_speedup or speedup < max(1, step_speedup) + SPEEDUP_EPSILON:
        return None
    return "all" if step_speedup < 1 + SPEEDUP_EPSILON else "part"


def break_even_us(result: Result) -> float:
    """The time for each launch at which the host of a host-bound step would just keep up with the GPU."""
    assert result.host
    return result.total_ms * 1e3 / result.host.launches


def describe_remedy(host_us: float) -> str:
    return (
        "CUDA graphs would uncover the gain (--host-us 0 shows it), as would a host faster than "
        f"{math.floor(host_us * 10) / 10:g} us a launch, or more tokens in a step."
    )


def host_advice(result: Result) -> list[str]:
    """What the wait for the host means for a faster kernel, if this step has such a wait."""
    if not result.host_bound:
        return []
    part = result.what_if and hidden_part(result.what_if.speedup, result.what_if.step_speedup)
    effect = f"which hides {part} of the assumed gain" if part else HIDES_ANY
    return [f"The step waits for the host, {effect}. {describe_remedy(break_even_us(result))}"]


def projection_notes(results: Iterable[Result]) -> list[str]:
    projected = any(row.source == "projected" for result in results for row in result.ops)
    return [f"some times are {UNCERTAIN['projected']}"] * projected


def named_warnings(runs: Runs) -> list[str]:
    """Lists each warning once. A warning that only some runs have is followed by their names."""
    owners = grouped((warning, name) for name, result in runs for warning in dict.fromkeys(result.warnings))
    return [text if len(names) == len(runs) else f"{text} ({', '.join(names)})" for text, names in owners.items()]


def op_times(results: Sequence[Result]) -> dict[str, list[float | None]]:
    """Each op's time in each result, longest first; None where a result has no such op."""
    times: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(results))
    for index, result in enumerate(results):
        for row in result.ops:
            times[row.op][index] = (times[row.op][index] or 0) + row.ms
    return dict(sorted(times.items(), key=lambda item: -max(ms or 0 for ms in item[1])))


def subject(results: Sequence[Result]) -> str:
    """A report's title: the models, and the parts of the setup that all the results have in common."""
    models = ", ".join(dict.fromkeys(result.model for result in results))
    columns = zip(*map(_subject_parts, results), strict=True)
    shared = [parts[0] for parts in columns if parts[0] and len(set(parts)) == 1]
    return f"{models}: {', '.join(shared)}" if shared else models


def _subject_parts(result: Result) -> tuple[str, ...]:
    checkpointed = "checkpointed" * result.training_options.checkpoint
    return result.parallelism.describe_replica(), result.dtype, result.describe_workload(), checkpointed
