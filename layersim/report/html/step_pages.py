"""The pages about whole steps: a run, a comparison, a tuning, and saved runs side by side."""

from collections.abc import Sequence

from layersim.report.facts import launch_bound, named_warnings, op_times
from layersim.report.html.answers import best_rival, comparison_answer, result_answer, side_by_side_answer
from layersim.report.html.document import document, note, section, tabs
from layersim.report.html.markup import Content
from layersim.report.html.op_tables import op_by_op, op_table
from layersim.report.html.palette import Palette
from layersim.report.html.provenance import provenance
from layersim.report.html.roofline import roofline
from layersim.report.html.stacks import stacks
from layersim.report.html.variant_tables import change_table, control_table, ranking_table, run_table, variant_table
from layersim.report.subject import subject
from layersim.spec.comparison import Comparison, Tuning
from layersim.spec.result import Result
from layersim.spec.side_by_side import UNCHANGED, SideBySide

Runs = Sequence[tuple[str, Result]]


def result_page(result: Result) -> str:
    runs = [(result.model, result)]
    return document(subject([result]), result_answer(result), _warnings(runs), _breakdown(runs), provenance(runs))


def comparison_page(comparison: Comparison, extra: Content = None) -> str:
    ran = [variant for variant in comparison.variants if variant.result]
    runs = [(variant.name, variant.result) for variant in ran if variant.result]
    failures = [f"{variant.name} failed: {variant.error}" for variant in comparison.variants if not variant.result]
    best = best_rival(comparison)
    method = (
        f"the median of {comparison.rounds} interleaved rounds; intervals are 95% confidence intervals"
        if comparison.rounds
        else "an interval comes from the estimator's error in the rows that differ"
    )
    return document(
        subject([result for _, result in runs]),
        comparison_answer(comparison),
        [*failures, *_warnings(runs)],
        section("variants", "Variants", variant_table(comparison)),
        extra,
        _breakdown(runs, comparison.ops, ran.index(best) if best else 0),
        provenance(runs, method),
    )


def tuning_page(tuning: Tuning) -> str:
    use = note(f"Use them with --preset {tuning.path}") if tuning.path else None
    return comparison_page(tuning.comparison, section("ranking", "The fastest backends", ranking_table(tuning), use))


def side_by_side_page(side_by_side: SideBySide) -> str:
    runs = list(side_by_side.runs.items())
    return document(
        subject([result for _, result in runs]),
        side_by_side_answer(side_by_side),
        [*side_by_side.warnings, *_warnings(runs)],
        section("variants", "Runs", run_table(side_by_side)),
        section(
            "stack", "Backends and versions", change_table(side_by_side) if side_by_side.changes else note(UNCHANGED)
        ),
        _breakdown(runs),
        provenance(runs, "the runs were made apart, so small differences may be noise"),
    )


def _warnings(runs: Runs) -> list[str]:
    warnings = named_warnings(runs)
    if any(launch_bound(result) for _, result in runs):
        warnings.append("run eagerly this step is launch-bound; the times assume no gaps between launches")
    return warnings


def _breakdown(runs: Runs, compared: Sequence[str] = (), chosen: int = 0) -> Content:
    ops = op_times([result for _, result in runs])
    palette = Palette([*(op for op in compared if op in ops), *ops])

    def details(result: Result) -> Content:
        hint = "Click a heading to sort" + (
            ", or an op to see its kernels." if any(r.kernels for r in result.ops) else "."
        )
        return (
            section("ops", "Ops and kernels", op_table(result, palette), note(hint)),
            section("roofline", "Roofline", roofline(result, palette)),
        )

    key = "Colours are ops. The rules under a bar are the model's blocks, with their milliseconds."
    bars = section("stacks", "Where the time goes", stacks(runs, palette), note(key))
    robot = any(result.control for _, result in runs)
    rate = section("control", "Control rate", control_table(runs)) if robot else None
    if len(runs) == 1:
        return rate, bars, details(runs[0][1])
    changes = op_by_op(runs, palette, compared)
    return (
        rate,
        bars,
        section("changes", "Ops whose time differs, in ms", changes) if changes else None,
        tabs([(name, details(result)) for name, result in runs], chosen),
    )
