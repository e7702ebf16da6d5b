"""Where the figures came from, and what they leave out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from layersim.report.facts import (
    comm_source,
    describe_gains,
    describe_load,
    describe_phases,
    describe_ranks,
    launch_bound,
    left_out,
)
from layersim.report.html.document import section
from layersim.report.html.markup import Content, Markup, tag
from layersim.report.text import counted, format_gib, format_ms, format_share, gpu_name
from layersim.spec.cards import CARDS
from layersim.spec.result import Result, RowSource


def provenance(runs: Sequence[tuple[str, Result]], method: str | None = None) -> Markup:
    """A fact that all runs share is given once; otherwise each value names its runs."""
    owners: dict[str, dict[str, list[str]]] = {}
    for name, result in runs:
        for key, value in _facts(result):
            if value:
                owners.setdefault(key, {}).setdefault(value, []).append(name)

    def lines(values: dict[str, list[str]]) -> Iterator[Markup]:
        for value, names in values.items():
            whose = None if len(names) == len(runs) else tag("span", f" ({', '.join(names)})", class_="whose")
            yield tag("p", value, whose)

    entries = [(key, lines(values)) for key, values in owners.items()]
    return fact_list([("Method", method), *entries, ("Left out", left_out(runs[0][1]))])


def fact_list(facts: Iterable[tuple[str, Content]]) -> Markup:
    entries = ((tag("dt", key), tag("dd", value)) for key, value in facts if value)
    return section("provenance", "Where the figures come from", tag("dl", entries))


def gpu_title(gpu: str) -> str:
    return CARDS[gpu].name if gpu in CARDS else gpu_name(gpu)


def _facts(result: Result) -> Iterator[tuple[str, str | None]]:
    yield "Source", _source(result)
    yield "Device", gpu_title(result.gpu)
    yield "Load" if result.source == "measured" else "Expected load", describe_load(result.load)
    yield "Share of the time", _shares(result)
    if result.compute_range_ms:
        low, high = map(format_ms, result.compute_range_ms)
        yield "Error range", f"compute {format_ms(result.compute_ms)} ms, from {low} to {high} by leave-one-out error"
    if result.comm_ms:
        yield "Communication", f"{format_ms(result.comm_ms)} ms, {comm_source(result)}"
    if result.ranks:
        yield "Ranks", describe_ranks(result.ranks)
    if result.what_if:
        yield "Assumed", f"{describe_gains(result.what_if)}; all else is kept as it was, so the gain is an upper bound"
    if result.training:
        yield "Training", ", ".join(result.training.options.describe())
        yield "Phases", describe_phases(result)
    yield "Launches", _launches(result)
    yield "Memory", _memory(result)
    yield "Preset", result.preset
    yield "Gates", result.gates
    yield "Routing", result.routing
    for library, version in sorted(result.versions.items()):
        yield "Versions", f"{library} {version}"
    for text in dict.fromkeys(result.notes):
        yield "Notes", text


def _source(result: Result) -> str:
    if result.source == "estimated":
        return "estimated from stored measurements; nothing was run"
    scaled = " and scaled" if result.layers_built < result.layers else ""
    return f"measured: {result.layers_built} of {counted(result.layers, 'layer')} run{scaled}"


def _shares(result: Result) -> str:
    times = {source: sum(row.ms for row in result.ops if row.source == source) for source in get_args(RowSource)}
    return ", ".join(f"{format_share(ms, result.total_ms)} {source}" for source, ms in times.items() if ms)


def _launches(result: Result) -> str | None:
    if result.gpu == "cpu":
        return None
    text = f"{result.launches:,}; the total assumes no gaps between them"
    if result.wall_ms is not None:
        text += f". Run eagerly, the compute took {format_ms(result.wall_ms)} ms"
    return text + (", so it is launch-bound" if launch_bound(result) else "")


def _memory(result: Result) -> str:
    memory = result.memory_gib
    verdict = {True: ", which fits", False: ", which does not fit", None: ""}[result.fits]
    return f"{format_gib(memory.peak)} GiB at the peak on each rank{verdict}; weights {format_gib(memory.weights)} GiB"
