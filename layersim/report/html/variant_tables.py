"""The tables that rank things: variants, saved runs, control rates and an op's backends."""

from collections.abc import Sequence

from layersim.report.facts import compared_ops, remarks
from layersim.report.html.markup import Markup
from layersim.report.html.table import Cell, Row, number, table
from layersim.report.text import format_ms, gpu_name
from layersim.spec.comparison import Comparison, OpRanking, Tuning, Variant
from layersim.spec.result import Result
from layersim.spec.side_by_side import SideBySide


def variant_table(comparison: Comparison) -> Markup:
    baseline = next(variant for variant in comparison.variants if variant.result)

    def row(variant: Variant) -> Row:
        result, interval = variant.result, variant.interval
        cells = (
            variant.name,
            number(variant.parameters, "{:,.0f}".format),
            number(variant.speedup, "{:.3f}x".format),
            number(variant.op_speedup, "{:.2f}x".format),
            number(result.total_ms if result else None, format_ms),
            number(variant.op_ms, format_ms),
            number(variant.op_share, "{:.1%}".format),
            Cell("{:.3f} to {:.3f}".format(*interval), interval[0]) if interval else "",
            remarks(result, variant is baseline, variant.tie, comparison.ops) if result else "failed",
        )
        return Row(cells, style=None if result else "failed")

    ops = compared_ops(comparison)
    speedups = (">model speedup", f">{ops} speedup")
    headers = ("variant", ">parameters", *speedups, ">model ms", f">{ops} ms", ">share", ">model interval", "remarks")
    return table(headers, [row(variant) for variant in comparison.variants])


def run_table(side_by_side: SideBySide) -> Markup:
    rows = [
        Row(
            [
                name,
                number(side_by_side.speedup(result), "{:.3f}x".format),
                number(result.total_ms, format_ms),
                number(result.tokens_per_s, "{:,.0f}".format),
                number(result.tp, str),
                result.dtype,
                f"{result.source}, {gpu_name(result.gpu)}",
                remarks(result, result is side_by_side.baseline),
            ]
        )
        for name, result in side_by_side.runs.items()
    ]
    ratio = ">time ratio" if side_by_side.differences else ">speedup"
    return table(("run", ratio, ">model ms", ">tokens/s", ">TP", "dtype", "source", "remarks"), rows)


def change_table(side_by_side: SideBySide) -> Markup:
    rows = [Row([key, *(value or "-" for value in values)]) for key, values in side_by_side.changes.items()]
    return table(("differs", *side_by_side.runs), rows)


def ranking_table(tuning: Tuning) -> Markup:
    def row(entry: OpRanking) -> Row:
        ms = {time.backend: time.ms for time in entry.times}
        others = (f"{name} {format_ms(ms[name])}" for name in ms if name not in (entry.current, entry.fastest))
        guessed = [time.backend for time in entry.times if time.source == "extrapolated"]
        fastest, current = ((name, number(ms.get(name), format_ms)) for name in (entry.fastest, entry.current))
        return Row([entry.op, *fastest, *current, ", ".join(others), ", ".join(guessed)])

    headers = ("op", "fastest", ">ms", "in use", ">ms", "others", "extrapolated")
    return table(headers, [row(entry) for entry in tuning.ranking if len(entry.times) > 1])


def control_table(runs: Sequence[tuple[str, Result]]) -> Markup:
    controls = [(name, result.control) for name, result in runs if result.control]
    stages = dict.fromkeys(stage for _, control in controls for stage in control.stages_ms)
    rows = [
        Row(
            [
                name,
                *(number(hz, "{:,.1f}".format) for hz in (control.hz, control.eager_hz)),
                *(number(ms, format_ms) for ms in (control.graph_ms, *map(control.stages_ms.get, stages))),
                *(number(count, str) for count in (control.views, control.steps)),
            ]
        )
        for name, control in controls
    ]
    rates = (">Hz with CUDA graphs", ">Hz eager", ">graph ms")
    return table(("run", *rates, *(f">{stage} ms" for stage in stages), ">views", ">steps"), rows)
