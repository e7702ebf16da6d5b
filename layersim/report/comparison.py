"""The tables and sentences about a comparison that the terminal and the pages share."""

from collections.abc import Iterator

from layersim.report import facts
from layersim.report.modes import common_mode, common_unit, mode_report
from layersim.report.modes.base import describe_host
from layersim.report.text import Number, Table, format_whole, grouped, number
from layersim.spec.errors import listing
from layersim.spec.io.counts import counted
from layersim.spec.results.comparison import Comparison, OpRanking, Tuning, Variant
from layersim.spec.results.step import Result

WHOLE_LAYOUTS = (
    "a speedup is the ratio of the tokens that all of a variant's GPUs handle each second; "
    "tokens/s per GPU shows what it costs"
)


def compared_ops(comparison: Comparison, many: str = "ops") -> str:
    """A fused op counts as its parts, so that `conv`, `gdn_inputs` and their fusion have one name."""
    parts = dict.fromkeys(part for op in comparison.ops for part in op.split("+"))
    whole = next((op for op in comparison.ops if set(op.split("+")) == parts.keys()), None)
    return whole or ("+".join(parts) if len(parts) < 3 else many)


def variant_table(comparison: Comparison, ratio: str = "speedup", narrow: bool = False) -> Table:
    """Layouts are listed from the best down, and other variants in the order in which they were asked for.

    A `narrow` table leaves the long name of a fusion out of its headers.
    """
    ops, layouts, ran = compared_ops(comparison), comparison.compares_layouts, comparison.ran
    ops = "ops" if narrow and "+" in ops else ops
    mode = common_mode(result for _, result in ran)

    def cells(variant: Variant, result: Result) -> dict[str, str]:
        own = mode(result).variant_cells(variant, ops, ratio)
        rate = {">tokens/s per GPU": number(result.tokens_per_s_per_gpu if layouts else None, format_whole)}
        return {
            "variant": variant.name,
            ">GPUs": number(result.gpus if layouts else None, format_whole),
            **{header: cell for header, cell in rate.items() if header not in own},
            ">parameters": number(variant.parameters, format_whole),
            **own,
            "remarks": _remarks(variant, result, comparison),
        }

    rows = [cells(*run) for run in (comparison.ranked if layouts else ran)]
    for failed in (variant for variant in comparison.variants if not variant.result):
        rows += [{"variant": failed.name, ">parameters": number(failed.parameters, format_whole), "remarks": "failed"}]
    return list(rows[0]), [[row.get(header, "") for header in rows[0]] for row in rows]


def variant_notes(comparison: Comparison) -> list[str]:
    results = [result for _, result in comparison.ran]
    notes = [text for result in results for text in mode_report(result).variant_notes(results[0])]
    sizes = {(result.gpus, result.dp) for result in results}
    return list(dict.fromkeys((*notes, *[WHOLE_LAYOUTS] * (len(sizes) > 1))))


def is_tie(variant: Variant) -> bool:
    """Whether both the GPU's time and the step's time tie with the baseline. The host's time can break a GPU tie."""
    step, gpu = variant.step_speedup or 1, variant.speedup or 1
    return variant.tie and abs(step - 1) < abs(gpu - 1) + facts.SPEEDUP_EPSILON


def _remarks(variant: Variant, result: Result, comparison: Comparison) -> str:
    """An uncertain source is mentioned only if its row is large or belongs to a compared op."""
    notable = {
        row.source for row in result.ops if row.op in comparison.ops or row.ms > facts.NOTABLE_SHARE * result.total_ms
    }
    marks = {
        "baseline": variant is comparison.ran[0][0],
        "tie" if is_tie(variant) else "GPU tie": variant.tie,
        "upper bound" if variant.upper_bound else "assumed": result.what_if,
        **{source: source in notable and not result.what_if for source in facts.UNCERTAIN},
        "does not fit": result.fits is False,
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def best_layout(comparison: Comparison) -> str:
    (best, result), *others = comparison.ranked
    if result.fits is False:
        return "None of these layouts fits the card."
    text = (
        f"Of the layouts that fit, {best.name} gives the most tokens a second for each GPU: "
        f"{'at best ' * best.upper_bound}{result.tokens_per_s_per_gpu:,.0f} on {counted(result.gpus, 'GPU')}"
    )
    second, its = others[0]
    if its.fits is not False and not second.assumed:
        text += f", against {its.tokens_per_s_per_gpu:,.0f} for {second.name}"
    return f"{text}, {facts.describe_origins(each for _, each in comparison.ran)}."


def host_remarks(comparison: Comparison) -> Iterator[str]:
    """Says which gains the host hides, and whether the variants' different launch counts change the step's time."""
    (_, baseline), *others = ran = comparison.ran
    if not baseline.host:
        yield "Only the GPU's times are compared, because a result was saved without the host's."
    mode = mode_report(baseline)
    waiting = [(variant, result) for variant, result in others if mode_report(result).host_bound and not variant.tie]
    hidden = [(part, v.name, result) for v, result in waiting if (part := facts.hidden_part(v.speedup, v.step_speedup))]
    if hidden:
        names = {part: [name for its, name, _ in hidden if its == part] for part in ("all", "part")}
        parts = "; and ".join(f"{part} of the GPU's gain for {listing(of, 'and')}" for part, of in names.items() if of)
        remedy = mode.describe_remedy(min(facts.break_even_us(result) for *_, result in hidden))
        yield f"The host hides {parts}. {remedy}"
    launches = grouped((round(result.host.launches) if result.host else 0, variant.name) for variant, result in ran)
    if any(mode_report(result).waits_for_launches for _, result in ran) and len(launches) > 1:
        counts = "; ".join(f"{count:,} for {listing(of, 'and')}" for count, of in launches.items())
        yield f"A step that waits for the host gets longer with each launch, and the launches differ: {counts}."
    elif mode.host_bound and not hidden:
        yield "The baseline's step waits for the host, so its time does not follow the GPU's."
    yield from dict.fromkeys(text for _, result in ran for text in mode_report(result).advice())


def comparison_warnings(comparison: Comparison) -> list[str]:
    """What the host does to the gains, and which variants failed."""
    failures = (f"{variant.name} failed: {variant.error}" for variant in comparison.variants if not variant.result)
    return [*host_remarks(comparison), *failures]


def ranking_table(tuning: Tuning) -> Table:
    unit = common_unit(result for _, result in tuning.comparison.ran)

    def cells(entry: OpRanking) -> list[str]:
        ms = {t.backend: Number(facts.MARKS.get(t.source, "") + unit.format(t.ms), t.ms) for t in entry.times}
        others = ", ".join(f"{name} {ms[name]}" for name in ms if name not in (entry.current, entry.fastest))
        return [entry.op, entry.current, ms.get(entry.current, "-"), entry.fastest, ms[entry.fastest], others]

    rows = [cells(entry) for entry in tuning.ranking if len(entry.times) > 1]
    return ["op", "in use", f">{unit.name}", "fastest", f">{unit.name}", "others"], rows


def ranking_notes(tuning: Tuning) -> list[str]:
    sources = {time.source for entry in tuning.ranking if len(entry.times) > 1 for time in entry.times}
    return [f"{facts.MARKS[source]} {text}" for source, text in facts.UNCERTAIN.items() if source in sources]


def comparison_title(comparison: Comparison) -> str:
    """The model, and the parts of the layout and the workload that all variants share."""
    results = [result for _, result in comparison.ran]
    further = facts.common_parts([result.parallelism.describe_beyond_tp() for result in results])
    parts = [*_shared(results, tp="TP {}", ep="with EP"), *further, *_shared(results, dtype="{}")]
    parts += facts.common_parts([[*mode.work(), *mode.chunks()] for mode in map(mode_report, results)])
    # Variants with other mixers are named as `qwen35-9b+kda`.
    model = results[0].model if _shared(results, model="{}") else results[0].model.partition("+")[0]
    return f"{model}: {', '.join(parts)}"


def describe_method(comparison: Comparison) -> str:
    """Where the figures come from, and the settings that all variants share."""
    results = [result for _, result in comparison.ran]
    how = facts.describe_origins(results) + f" in {comparison.rounds} interleaved rounds" * bool(comparison.rounds)
    how += ", with communication from link tables" * any(result.comm_ms and not result.ranks for result in results)
    hosts = dict.fromkeys(describe_host(result.host) for result in results if result.host and result.gpu != "cpu")
    return "; ".join([how, *_shared(results, preset="preset {}", gates="gates {}", routing="routing {}"), *hosts])


def _shared(results: list[Result], **texts: str) -> list[str]:
    """Fills in the text of each field that is set, and equal in all results."""
    values = {field: {getattr(result, field) for result in results} for field in texts}
    return [texts[field].format(*found) for field, found in values.items() if len(found) == 1 and any(found)]


def comparison_notes(comparison: Comparison) -> list[str]:
    results = [result for _, result in comparison.ran]
    notes = dict.fromkeys(note for result in results for note in result.notes)
    return [*variant_notes(comparison), *notes, *facts.projection_notes(results)]
