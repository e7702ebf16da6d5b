"""The sentences about a step that the terminal and the pages share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from layersim.report.modes import Facts, Runs, mode_report
from layersim.report.modes.base import describe_kv_dtype
from layersim.report.text import format_gib, format_ms, gpu_name, grouped
from layersim.spec.errors import listing
from layersim.spec.results.step import IMBALANCE, Load, Ranks, Result, WhatIf

NOTABLE_SHARE = 0.02
SPEEDUP_EPSILON = 0.001
"""Speedups that differ by less than this are equal in the digits that a report shows."""
HIDES_ANY = "which would hide the gain of a faster kernel"
UNCERTAIN = {
    "extrapolated": "extrapolated from other shapes",
    "projected": "projected from the H200's samples, because this card has none of its own there",
}
"""The less certain sources of a time, which every report marks and explains."""
MARKS = {"extrapolated": "~", "projected": "^"}


def describe_origin(result: Result) -> str:
    return mode_report(result).origin()


def describe_origins(results: Iterable[Result]) -> str:
    """`estimated for H100 and H200`. Results of different sources are described apart."""
    cards = grouped((describe_origin(each).removesuffix(gpu_name(each.gpu)), gpu_name(each.gpu)) for each in results)
    return "; ".join(how + listing(dict.fromkeys(names), "and") for how, names in cards.items())


def describe_left_out(results: Sequence[Result]) -> str:
    prefix = any(result.prefix for result in results)
    return mode_report(results[0]).describe_left_out(prefix)


def headline_facts(result: Result) -> Facts:
    mode = mode_report(result)
    if what_if := result.what_if:
        bound = "upper bound of " * what_if.upper_bound
        yield "what if", f"{describe_gains(what_if)}: {bound}{mode.describe_what_if(what_if)}"
    yield from mode.leading_facts()
    if not (host := result.host):
        yield "host", "not in this saved result; the step takes longer if it waits for the host"
    elif result.gpu != "cpu" or host.ms:
        yield "host", mode.host_fact(host)
    yield "memory", _memory(result)


def other_facts(result: Result) -> Facts:
    mode = mode_report(result)
    yield "compute", _compute(result)
    if any(row.collective for row in result.ops):
        source = "measured between the ranks, without waiting" if result.ranks else "estimated from link tables"
        waits = ", including the wait for the busiest expert rank" * any(row.op == IMBALANCE for row in result.ops)
        yield "comm", f"{mode.unit.show(result.comm_ms)} {source}{waits}{mode.comm_remark}"
    if result.ranks:
        yield "ranks", _ranks(result.ranks)
    yield from mode.facts()
    if result.wall_ms is not None:
        yield mode.wall_fact(result.wall_ms)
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
    unit = mode_report(result).unit
    text = f"{unit.show(result.compute_ms)} {result.source}"
    if result.compute_range_ms:
        text += " (range {} to {})".format(*map(unit.format, result.compute_range_ms))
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


def describe_load(load: Load) -> str:
    readings = {"MHz": load.clock_mhz, "W": load.power_w}
    return ", ".join(f"{value:,.0f} {unit}" for unit, value in readings.items() if value)


def describe_gains(what_if: WhatIf) -> str:
    return ", ".join(f"{op}={gain}" for op, gain in what_if.ops.items())


def describe_versions(versions: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions)


def all_versions(results: Iterable[Result]) -> str:
    """Names every version of a library, because two of them may be compared."""
    versions = grouped(sorted({pair for result in results for pair in result.versions.items()}))
    return describe_versions((name, listing(found, "and")) for name, found in versions.items())


def hidden_part(speedup: float | None, step_speedup: float | None) -> str | None:
    """How much of the GPU's gain the host hides: `all`, `part`, or None if the step gains as much."""
    if not speedup or not step_speedup or speedup < max(1, step_speedup) + SPEEDUP_EPSILON:
        return None
    return "all" if step_speedup < 1 + SPEEDUP_EPSILON else "part"


def break_even_us(result: Result) -> float:
    """The time for each launch at which the host of a host-bound step would just keep up with the GPU."""
    assert result.host
    return result.total_ms * 1e3 / result.host.launches


def advice(result: Result) -> list[str]:
    """What would keep the gain of a faster kernel from showing, such as a wait for the host."""
    mode = mode_report(result)
    if not mode.host_bound:
        return list(mode.advice())
    part = result.what_if and hidden_part(result.what_if.speedup, result.what_if.step_speedup)
    effect = f"which hides {part} of the assumed gain" if part else HIDES_ANY
    return [f"The step waits for the host, {effect}. {mode.describe_remedy(break_even_us(result))}"]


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
    if results[0].describe_workload() not in shared:
        shared += common_parts([mode_report(result).inputs() for result in results])
    return f"{models}: {', '.join(shared)}" if shared else models


def common_parts(descriptions: Sequence[list[str]]) -> list[str]:
    return [part for part in descriptions[0] if all(part in parts for parts in descriptions)]


def _subject_parts(result: Result) -> tuple[str, ...]:
    checkpointed = "checkpointed" * result.training_options.checkpoint
    kv_dtype = "".join(describe_kv_dtype(result.kv_dtype))
    return result.parallelism.describe_replica(), result.dtype, result.describe_workload(), checkpointed, kv_dtype
