"""The reports of `compare` and `tune`."""

from rich.console import Console

from layersim.report.facts import describe_origin, describe_versions, left_out, named_warnings, projection_notes
from layersim.report.tables import print_line, print_table
from layersim.report.variants import best_layout, host_remarks, ranking_notes, ranking_table, variant_table
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.descriptions import describe_work
from layersim.spec.results.side_by_side import describe_host
from layersim.spec.results.step import Result


def print_comparison(comparison: Comparison, console: Console) -> None:
    runs = [(variant.name, result) for variant, result in comparison.ran]
    results = [result for _, result in runs]
    _print_headline(comparison, results, console)
    print_table(console, *variant_table(comparison))
    console.print()
    if comparison.of_layouts:
        print_line(console, best_layout(comparison), "bold")
    failures = [f"{variant.name} failed: {variant.error}" for variant in comparison.variants if variant.error]
    for line in (*host_remarks(comparison), *failures, *(f"warning: {text}" for text in named_warnings(runs))):
        print_line(console, line, "yellow")
    for note in (*dict.fromkeys(note for result in results for note in result.notes), *projection_notes(results)):
        print_line(console, f"note: {note}", "dim")
    versions = {name: version for result in results for name, version in result.versions.items()}
    print_line(console, f"versions: {describe_versions(sorted(versions.items()))}", "dim")
    print_line(console, f"left out: {left_out(results[0])}", "dim")


def _print_headline(comparison: Comparison, results: list[Result], console: Console) -> None:
    def shared(text: str, field: str) -> list[str]:
        values = {getattr(result, field) for result in results}
        return [text.format(*values)] if len(values) == 1 and any(values) else []

    first = results[0]
    parts = [*shared("TP {}", "tp"), *shared("with EP", "ep"), *shared("{}", "dtype")]
    parts += [describe_work(first), *shared("chunks of {:,}", "chunk")]
    # Variants with other mixers are named as `qwen35-9b+kda`.
    model = first.model if shared("{}", "model") else first.model.partition("+")[0]
    print_line(console, f"{model}: {', '.join(parts)}", "bold")
    how = describe_origin(first) + f" in {comparison.rounds} interleaved rounds" * bool(comparison.rounds)
    parts = [how + (", with communication from link tables" if any(result.comm_ms for result in results) else "")]
    parts += [*shared("preset {}", "preset"), *shared("gates {}", "gates"), *shared("routing {}", "routing")]
    hosts = dict.fromkeys(describe_host(result.host) for result in results if result.host and result.gpu != "cpu")
    print_line(console, "; ".join([*parts, *hosts]))
    console.print()


def print_tuning(tuning: Tuning, console: Console) -> None:
    print_table(console, *ranking_table(tuning))
    for note in ranking_notes(tuning):
        print_line(console, note, "dim")
    console.print()
    print_comparison(tuning.comparison, console)
    if tuning.path:
        print_line(console, f"wrote {tuning.path}; use it with --preset {tuning.path}", "bold")
