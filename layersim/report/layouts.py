"""The sentences and the table of `plan`, which the terminal, Markdown and the page share."""

import re
import shlex
from collections.abc import Iterator
from itertools import groupby

from layersim.report.text import MS, Table, format_gib, format_ms, format_rate, format_whole, gpu_name, grouped, number
from layersim.spec.errors import listing
from layersim.spec.io.counts import counted
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.results.layouts import LayoutRanking, RankedLayout

_EXTRAPOLATED = re.compile(r"([0-9]+)% of the compute time is extrapolated ")
"""Nearly every layout has this warning with its own figure, so the table gives it a column."""
_PROJECTED = re.compile(r"^[0-9]+% (of the compute time is projected from [^:]*):.*")
_DEFAULTS = {"pp": 1, "cp": 1, "routing": "random"}


def subject(ranking: LayoutRanking) -> str:
    targets = {"TTFT": ranking.ttft_ms, "TPOT": ranking.tpot_ms}
    within = [f"{name} within {ms:g} ms" for name, ms in targets.items() if ms]
    parts = [counted(ranking.gpus, "GPU"), *_settings(ranking, ranking.layouts[0], varied=False), ranking.workload]
    return f"{ranking.model}: {', '.join(parts + within)}"


def layout_name(ranking: LayoutRanking, layout: RankedLayout) -> str:
    """It includes the dtype and the card if the layouts differ in them."""
    split = Parallelism(**{key: value for key, value in layout.options.items() if key in Parallelism.__annotations__})
    return ", ".join([split.describe(), *_settings(ranking, layout, varied=True)])


def _settings(ranking: LayoutRanking, layout: RankedLayout, varied: bool) -> list[str]:
    gpu = layout.options["gpu"]
    names = {"gpu": gpu if "." in gpu or "/" in gpu else gpu_name(gpu), "dtype": layout.options["dtype"]}
    return [name for key, name in names.items() if varied == (len({x.options[key] for x in ranking.layouts}) > 1)]


def headline(ranking: LayoutRanking) -> str:
    best = ranking.layouts[0]
    name, training = layout_name(ranking, best), ranking.mode == "train"
    if best.tokens_per_s_per_gpu is None:
        return "No layout can run; the reasons follow. More GPUs or a smaller --dtype leave more room."
    if not best.meets:
        return f"No layout {'fits' if training else 'meets the target'}. {name} comes closest, but {best.reason}."
    rate = f"{format_rate(best.tokens_per_s_per_gpu)} {'output ' * (not training)}tokens/s for each GPU"
    rate = f"{'at best ' * ('what_if' in best.options)}an estimated {rate}"
    if training:
        return f"{name} is best, with {rate} and a step of {MS.show(best.step_ms or 0)}."
    text = f"{name} is best, with {rate} at a concurrency of {best.options['concurrency']:,}."
    return text + _unison_caveat(ranking) if best.in_unison else text


def _unison_caveat(ranking: LayoutRanking) -> str:
    text = " That needs requests of equal length; with unequal ones, it can lose half of that rate."
    if other := next((layout for layout in ranking.layouts if layout.meets and not layout.in_unison), None):
        rate = format_rate(other.tokens_per_s_per_gpu or 0)
        text += (
            f" The best layout whose replicas do not wait for each other is {layout_name(ranking, other)}, at {rate}."
        )
    return f"{text} For live traffic, plan with a range such as --output 819-1024."


def layout_table(ranking: LayoutRanking) -> Table:
    """A training step that does not fit has no rate, because nobody could reach it."""
    training = ranking.mode == "train"

    def cells(place: int, layout: RankedLayout) -> dict[str, str]:
        options, runs = layout.options, layout.meets or not training
        first = {
            ">#": number(place, str),
            "layout": layout_name(ranking, layout),
            "fits" if training else "meets": "yes" if layout.meets else "no",
            ">tokens/s per GPU": number(layout.tokens_per_s_per_gpu if runs else None, format_rate),
        }
        if training:
            return first | {
                ">--batch": number(options.get("batch"), format_whole),
                ">--accumulate": number(options.get("accumulate"), format_whole),
                "checkpoint": options.get("checkpoint_policy")
                or {True: "full", False: "no", None: ""}[options.get("checkpoint")],
                ">step ms": number(layout.step_ms if runs else None, format_ms),
                ">peak GiB": number(layout.peak_gib, format_gib),
            }
        return first | {
            ">concurrency": number(options.get("concurrency"), format_whole),
            ">TTFT ms": number(layout.ttft_ms, format_ms),
            ">TPOT ms": number(layout.tpot_ms, format_ms),
            "limited by": layout.limit or "",
        }

    rows = [
        cells(place, layout) | {">extrapolated": number(_extrapolated_percent(layout), "{}%".format)}
        for place, layout in enumerate(ranking.layouts, 1)
    ]
    return list(rows[0]), [list(row.values()) for row in rows]


def _extrapolated_percent(layout: RankedLayout) -> int | None:
    return next((int(found[1]) for found in map(_EXTRAPOLATED.match, layout.warnings) if found), None)


def reasons(ranking: LayoutRanking) -> list[tuple[str, str]]:
    """Each reason once, with the places of the layouts that fail for it."""

    def reason(layout: RankedLayout) -> str:
        """The table has each training step's peak, so those that do not fit can share a line."""
        if layout.step_ms and layout.peak_gib and layout.excess:
            return f"even the lowest peak of memory is above the budget of {layout.peak_gib / layout.excess:,.1f} GiB"
        return layout.reason or ""

    places = grouped((reason(layout), place) for place, layout in enumerate(ranking.layouts, 1) if layout.reason)
    return [(_places(own), reason) for reason, own in places.items()]


def all_warnings(ranking: LayoutRanking) -> list[str]:
    """A warning that only some of the estimated layouts have is followed by their places."""
    ran = [(place, layout) for place, layout in enumerate(ranking.layouts, 1) if layout.tokens_per_s_per_gpu]
    texts = ((_PROJECTED.sub(r"some or all \1", text), place) for place, layout in ran for text in layout.warnings)
    places = grouped(dict.fromkeys(texts))
    places = {text: some for text, some in places.items() if not _EXTRAPOLATED.match(text)}
    own = (text if len(some) == len(ran) else f"{text} ({_places(some)})" for text, some in places.items())
    unsure = any(_extrapolated_percent(layout) for _, layout in ran)
    column = "the last column is the share of the compute time outside the measured shapes, which is less sure"
    return [*ranking.warnings, *own, *[column] * unsure]


def _places(places: list[int]) -> str:
    runs = ([place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    parts = [part for run in runs for part in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run))]
    return f"layout{'s' * (len(places) > 1)} {listing(parts, 'and')}"


def facts(ranking: LayoutRanking) -> Iterator[tuple[str, str]]:
    best = ranking.layouts[0]
    if gains := {op: gain for each in ranking.layouts for op, gain in each.options.get("what_if", {}).items()}:
        yield "what if", ", ".join(f"{op}={gain}" for op, gain in gains.items())
    if best.tokens_per_s_per_gpu:
        yield "details", shlex.join(["layersim", "run", ranking.given_as or ranking.model, *_arguments(best)])
    yield "source", "estimated from stored measurements and link tables; nothing was run"
    if ranking.mode == "serve":
        yield "note", "TTFT and TPOT are means in a closed loop whose clients all start at once"
    if ranking.mode == "train":
        yield "left out", "interleaved pipeline schedules"
    else:
        yield "left out", "pipeline stages, context parallelism, and separate servers for prefill and decode"


def _arguments(layout: RankedLayout) -> Iterator[str]:
    for name, value in layout.options.items():
        flag = "--backend" if name == "backends" else f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            yield from (word for op, own in value.items() for word in (flag, f"{op}={own}"))
        elif isinstance(value, bool):
            yield from [flag] * value
        elif value != _DEFAULTS.get(name):
            yield from (flag, "+".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
