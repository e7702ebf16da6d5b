"""The reports of `compare` and `tune`."""

from rich.console import Console

from layersim.report.facts import compared_ops, launch_bound, left_out, named_warnings, remarks
from layersim.report.tables import print_line, print_table
from layersim.report.text import format_ms, gpu_name
from layersim.spec.comparison import Comparison, OpRanking, Tuning, Variant
from layersim.spec.describing import describe_work
from layersim.spec.result import Result


def print_comparison(comparison: Comparison, console: Console) -> None:
    runs = [(variant.name, variant.result) for variant in comparison.variants if variant.result]
    results = [result for _, result in runs]
    _print_headline(comparison, results, console)
    ops = compared_ops(comparison)
    of_op, of_model = (f">{ops} ms", ">share", f">{ops} speedup"), (">model ms", ">model speedup", ">interval")
    rows = (_cells(variant, comparison) for variant in comparison.variants)
    print_table(console, ("variant", ">parameters", *of_op, *of_model, ""), rows)
    console.print()
    for variant in comparison.variants:
        if variant.error:
            print_line(console, f"{variant.name} failed: {variant.error}", "yellow")
    for warning in named_warnings(runs):
        print_line(console, f"warning: {warning}", "yellow")
    for note in dict.fromkeys(note for result in results for note in result.notes):
        print_line(console, f"note: {note}", "dim")
    if any(map(launch_bound, results)):
        print_line(
            console, "Run eagerly this step is launch-bound; the speedups assume no gaps between launches.", "dim"
        )
    versions = {name: version for result in results for name, version in result.versions.items()}
    print_line(
        console, "versions: " + ", ".join(f"{name} {version}" for name, version in sorted(versions.items())), "dim"
    )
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
    gpu = gpu_name(first.gpu)
    how = (
        f"measured on {gpu} in {comparison.rounds} interleaved rounds" if comparison.rounds else f"estimated for {gpu}"
    )
    parts = [how + (", with communication from link tables" if any(result.comm_ms for result in results) else "")]
    parts += [*shared("preset {}", "preset"), *shared("gates {}", "gates"), *shared("routing {}", "routing")]
    print_line(console, "; ".join(parts))
    console.print()


def _cells(variant: Variant, comparison: Comparison) -> tuple[str, ...]:
    result, parameters = variant.result, f"{variant.parameters:,}" if variant.parameters else ""
    if result is None:
        return variant.name, parameters, *[""] * 6, "failed"
    baseline = next(each for each in comparison.variants if each.result)
    return (
        variant.name,
        parameters,
        format_ms(variant.op_ms) if variant.op_ms else "",
        f"{variant.op_share:.1%}" if variant.op_share else "",
        f"{variant.op_speedup:.2f}x" if variant.op_speedup else "",
        format_ms(result.total_ms),
        f"{variant.speedup:.3f}x",
        "{:.3f}-{:.3f}".format(*variant.interval) if variant.interval else "",
        remarks(result, variant is baseline, variant.tie, comparison.ops),
    )


def print_tuning(tuning: Tuning, console: Console) -> None:
    def cells(entry: OpRanking) -> tuple[str, ...]:
        times = {time.backend: format_ms(time.ms) + "*" * (time.source == "extrapolated") for time in entry.times}
        others = (f"{name} {ms}" for name, ms in times.items() if name not in (entry.current, entry.fastest))
        return (
            entry.op,
            entry.current,
            times.get(entry.current, "-"),
            entry.fastest,
            times[entry.fastest],
            ", ".join(others),
        )

    contested = [entry for entry in tuning.ranking if len(entry.times) > 1]
    print_table(console, ("op", "in use", ">ms", "fastest", ">ms", "others"), map(cells, contested))
    if any(time.source == "extrapolated" for entry in contested for time in entry.times):
        print_line(console, "* extrapolated", "dim")
    console.print()
    print_comparison(tuning.comparison, console)
    if tuning.path:
        print_line(console, f"wrote {tuning.path}; use it with --preset {tuning.path}", "bold")
