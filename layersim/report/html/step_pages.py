"""The pages about whole steps: a run, a comparison, a tuning, and saved runs side by side."""

from collections.abc import Sequence

from layersim.report.facts import headline_facts, host_advice, named_warnings, op_times
from layersim.report.html.answers import best_rival, comparison_answer, result_answer, side_by_side_answer
from layersim.report.html.document import document, note, section, tabs
from layersim.report.html.markup import Content
from layersim.report.html.op_tables import op_by_op, op_table
from layersim.report.html.palette import Palette
from layersim.report.html.provenance import fact_list, provenance
from layersim.report.html.roofline import roofline
from layersim.report.html.stacks import stacks
from layersim.report.html.table import table
from layersim.report.html.variant_tables import control_table
from layersim.report.subject import subject
from layersim.report.variants import host_remarks, ranking_notes, ranking_table, variant_table
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.side_by_side import UNCHANGED, SideBySide
from layersim.spec.results.step import Result

Runs = Sequence[tuple[str, Result]]


def result_page(result: Result) -> str:
    runs = [(result.model, result)]
    return document(
        subject([result]),
        result_answer(result),
        [*host_advice(result), *named_warnings(runs)],
        section("step", "The step", fact_list(headline_facts(result))),
        _breakdown(runs),
        provenance(runs),
    )


def comparison_page(comparison: Comparison, extra: Content = None) -> str:
    runs = [(variant.name, result) for variant, result in comparison.ran]
    failures = [f"{variant.name} failed: {variant.error}" for variant in comparison.variants if not variant.result]
    method = (
        f"the median of {comparison.rounds} interleaved rounds; intervals are 95% confidence intervals"
        if comparison.rounds
        else "an interval comes from the estimator's error in the rows that differ"
    )
    return document(
        subject([result for _, result in runs]),
        comparison_answer(comparison),
        [*host_remarks(comparison), *failures, *named_warnings(runs)],
        section("variants", "Variants", table(*variant_table(comparison))),
        extra,
        _breakdown(runs, comparison.ops, comparison.ran.index(best_rival(comparison))),
        provenance(runs, method),
    )


def tuning_page(tuning: Tuning) -> str:
    notes = [*ranking_notes(tuning), *([f"Use them with --preset {tuning.path}"] if tuning.path else [])]
    ranking = section("ranking", "The fastest backends", table(*ranking_table(tuning)), map(note, notes))
    return comparison_page(tuning.comparison, ranking)


def side_by_side_page(side_by_side: SideBySide) -> str:
    runs, comparison, changes = list(side_by_side.runs.items()), side_by_side.comparison, side_by_side.changes
    headers, rows = variant_table(comparison, "time ratio" if side_by_side.differences else "speedup")
    remarks = () if side_by_side.differences else host_remarks(comparison)
    return document(
        subject([result for _, result in runs]),
        side_by_side_answer(side_by_side),
        [*remarks, *side_by_side.warnings, *named_warnings(runs)],
        section("variants", "Runs", table(("run", *headers[1:]), rows)),
        section(
            "stack",
            "Backends and versions",
            table(("differs", *side_by_side.runs), changes) if changes else note(UNCHANGED),
        ),
        _breakdown(runs),
        provenance(runs, "the runs were made apart, so small differences may be noise"),
    )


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

    key = "A bar is the GPU's time, and its colours are ops. The lines under it mark the model's blocks, with their ms."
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
