"""Where the figures came from, and what they leave out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from layersim.report.facts import describe_load, headline_facts, left_out, other_facts, projection_notes
from layersim.report.html.document import section
from layersim.report.html.markup import Content, Markup, tag
from layersim.report.text import format_share, gpu_name
from layersim.spec.cards import CARDS
from layersim.spec.results.step import Result, RowSource


def provenance(runs: Sequence[tuple[str, Result]], method: str | None = None) -> Markup:
    """A fact that all runs share is given once; otherwise each value names its runs.

    Only a comparison has a `method`. A single run's page has the headline's facts at its top instead.
    """
    owners: dict[str, dict[str, list[str]]] = {}
    for name, result in runs:
        for key, value in (*(headline_facts(result) if method else ()), *_facts(result)):
            if value:
                owners.setdefault(key, {}).setdefault(value, []).append(name)

    def lines(values: dict[str, list[str]]) -> Iterator[Markup]:
        for value, names in values.items():
            whose = None if len(names) == len(runs) else tag("span", f" ({', '.join(names)})", class_="whose")
            yield tag("p", value, whose)

    entries = [(key, lines(values)) for key, values in owners.items()]
    return fact_section([("method", method), *entries, ("left out", left_out(runs[0][1]))])


def fact_list(facts: Iterable[tuple[str, Content]]) -> Markup:
    return tag("dl", ((tag("dt", key.capitalize()), tag("dd", value)) for key, value in facts if value))


def fact_section(facts: Iterable[tuple[str, Content]]) -> Markup:
    return section("provenance", "Where the figures come from", fact_list(facts))


def gpu_title(gpu: str) -> str:
    return CARDS[gpu].name if gpu in CARDS else gpu_name(gpu)


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    yield "device", gpu_title(result.gpu)
    yield from other_facts(result)
    if result.source == "estimated":
        yield "expected load", describe_load(result.load)
    yield "share of the time", _shares(result)
    if result.training:
        yield "training", ", ".join(result.training.options.describe())
    for library, version in sorted(result.versions.items()):
        yield "versions", f"{library} {version}"
    for text in (*dict.fromkeys(result.notes), *projection_notes([result])):
        yield "notes", text


def _shares(result: Result) -> str:
    times = {source: sum(row.ms for row in result.ops if row.source == source) for source in get_args(RowSource)}
    return ", ".join(f"{format_share(ms, result.total_ms)} {source}" for source, ms in times.items() if ms)
