"""The page of a sweep."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from layersim.report.facts import LEFT_OUT, ROBOT_LEFT_OUT, TRAINING_LEFT_OUT
from layersim.report.html.curves import curves
from layersim.report.html.document import document, note, section
from layersim.report.html.markup import Markup, tag
from layersim.report.html.palette import Palette
from layersim.report.html.provenance import fact_list, gpu_title
from layersim.report.html.sweep_names import Unit, axis_name, source_name, time_unit
from layersim.report.html.table import Cell, Row, number, table
from layersim.report.sweep import ASSUMED, origin
from layersim.report.text import counted, format_gib, format_ratio, kernel_name
from layersim.spec.catalog import load_model, model_names
from layersim.spec.errors import listing
from layersim.spec.settings import group_of, text_of
from layersim.spec.sweep import Sweep, SweepRow
from layersim.spec.vla import VlaConfig


def sweep_page(sweep: Sweep) -> str:
    unit, palette = time_unit(sweep), Palette(row.labels[sweep.axes[-1]] for row in sweep.rows)
    hint = note("Click a heading to sort, or a point with an arrow to see its parts.")
    return document(
        ": ".join(filter(None, (sweep.name, sweep.description))),
        sweep_answer(sweep),
        _warnings(sweep),
        section("curves", "Scaling", curves(sweep, palette, unit)),
        section("points", "Points", _point_table(sweep, palette, unit), hint),
        _provenance(sweep),
    )


def sweep_answer(sweep: Sweep) -> str:
    times, unit, last = [row.ms for row in sweep.rows if row.ms], time_unit(sweep), sweep.axes[-1]
    if not times:
        return "No point of this sweep has a time."
    where, contests = origin(sweep), _contests(sweep)
    if not contests:
        span = " to ".join(dict.fromkeys(map(unit.format, (min(times), max(times)))))
        return f"Over {counted(len(times), 'point')}, a {unit.per} takes {span} {unit.name}, {where}."
    winner, wins = Counter(rows[0].labels[last] for rows in contests).most_common(1)[0]
    lead = median((second.ms or 0) / (first.ms or 1) for first, second, *_ in contests if first.labels[last] == winner)
    return (
        f"With {axis_name(last)} {winner}, a {unit.per} is fastest in {wins:,} of {counted(len(contests), 'case')}, "
        f"by a median of {lead:.{2 if lead >= 1.1 else 3}f}x over the next, {where}."
    )


def _contests(sweep: Sweep) -> list[list[SweepRow]]:
    """Points that do the same work and differ only in the last axis, fastest first."""
    if sweep.axes[-1] in ("model", "op") or sweep.axes[-1].startswith("dims"):
        return []
    groups: dict[tuple[object, ...], list[SweepRow]] = {}
    for row in sorted((row for row in sweep.rows if row.ms), key=lambda row: row.ms or 0):
        groups.setdefault((row.tokens, *(row.labels[axis] for axis in sweep.axes[:-1])), []).append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def _warnings(sweep: Sweep) -> list[str]:
    missing = Counter(row.status for row in sweep.rows if row.status in ("failed", "skipped"))
    counts = [f"{count:,} {status}" for status, count in missing.items()]
    of_points = Counter(warning for row in sweep.rows for warning in row.warnings)
    guessed = sum(row.source == "extrapolated" for row in sweep.rows)
    assumed = sum(row.upper_bound for row in sweep.rows)
    total = counted(len(sweep.rows), "point")
    return [
        *([f"of {total}, {listing(counts, 'and')}; the table gives the reasons"] if counts else []),
        *([f"of {total}, {guessed:,} extrapolated from other shapes, which can change the order"] if guessed else []),
        *([f"of {total}, {assumed:,} with {ASSUMED}"] if assumed else []),
        *sweep.warnings,
        *(f"{text} ({counted(count, 'point')})" for text, count in of_points.most_common()),
    ]


def _point_table(sweep: Sweep, palette: Palette, unit: Unit) -> Markup:
    fastest_ms = {id(row): rows[0].ms for rows in _contests(sweep) for row in rows}
    figures = (
        f">{unit.name}",
        ">over the fastest",
        "source",
        "remarks",
        ">20% to 80%",
        f">wall {unit.name}",
        ">GB/s",
        ">over roofline",
        ">error",
        ">tokens/s",
        ">peak GiB",
    )

    def part(name: str, ms: float, title: str | None = None) -> Row:
        label = Cell(name, title=title, span=len(sweep.axes), style="kernel")
        return Row([label, number(ms, unit.format), Cell("", span=len(figures) - 1)])

    def point(row: SweepRow) -> Row:
        labels = [Cell(row.labels[axis]) for axis in sweep.axes[:-1]]
        labels.append(Cell((palette.swatch(name := row.labels[sweep.axes[-1]]), name)))
        best_ms, source = fastest_ms.get(id(row)), row.source if row.ms else row.status
        remarks = row.reason, _assumption(row, unit), "does not fit the card" * (row.fits is False)
        spread = row.p20_ms and row.p80_ms and f"{unit.format(row.p20_ms)} to {unit.format(row.p80_ms)}"
        cells: Sequence[Cell] = (
            Cell(labels[0].content, style="op"),
            *labels[1:],
            number(row.ms, unit.format),
            number(row.ms / best_ms if row.ms and best_ms else None, "{:.3f}x".format),
            Cell(tag("span", source_name(row), class_=f"source {source}")),
            Cell("; ".join(filter(None, remarks)), style="prose" if row.reason or row.upper_bound else None),
            Cell(spread or "", row.p20_ms),
            number(row.wall_ms, unit.format),
            number(row.gb_per_s, "{:,.1f}".format),
            number(row.over_roofline, format_ratio),
            number(row.error, "{:.2%}".format),
            number(row.tokens_per_s, "{:,.0f}".format),
            number(row.peak_gib, format_gib),
        )
        ops = [part(op, ms) for op, ms in sorted(row.ops_ms.items(), key=lambda item: -item[1])]
        kernels = sorted(row.kernels, key=lambda kernel: -kernel.ms)
        parts = ops or [part(kernel_name(kernel.name), kernel.ms, kernel.name) for kernel in kernels]
        return Row(cells, parts, style="failed" if row.status == "failed" else None)

    return table((*map(axis_name, sweep.axes), *figures), [point(row) for row in sweep.rows])


def _assumption(row: SweepRow, unit: Unit) -> str:
    if not row.upper_bound:
        return ""
    gains = ", ".join(f"{op}={gain}" for op, gain in group_of(row.settings, "what_if").items())
    baseline = f"{unit.format(row.baseline_ms)} {unit.name}" if row.baseline_ms else "a step"
    return f"assumes {gains}, from {baseline} {row.source}"


def _provenance(sweep: Sweep) -> Markup:
    rows = sweep.rows
    counts = Counter(map(source_name, rows))
    dates = sorted(row.measured_at for row in rows if row.measured_at)
    method = "the time that a call's kernels keep the device busy" if sweep.kind == "op" else "the whole step's time"
    return fact_list(
        [
            (
                "Times",
                method + ("; estimates come from stored measurements" if "estimated" in (sweep.source or "") else ""),
            ),
            ("Points", ", ".join(f"{count:,} {source}" for source, count in counts.items())),
            ("Device", ", ".join(map(gpu_title, sweep.gpus))),
            ("Measured", " to ".join(dict.fromkeys(dates[:1] + dates[-1:]))),
            ("Communication", "estimated from link tables" if any(row.comm_ms for row in rows) else None),
            ("Common settings", ", ".join(f"{key} {text_of(value)}" for key, value in sweep.common.items())),
            ("Environment", " ".join(f"{name}={value}" for name, value in sweep.environment.items())),
            ("Versions", [tag("p", f"{name} {version}") for name, version in sweep.versions.items()]),
            ("Notes", [tag("p", text) for text in sweep.notes]),
            ("Left out", [tag("p", text) for text in _left_out(sweep)]),
        ]
    )


def _left_out(sweep: Sweep) -> list[str]:
    if sweep.kind == "op":
        return ["the rest of the model, and the load that it adds"]
    # A row keeps only its model's name or path, and a saved sweep's files may be gone.
    named = [str(row.settings.get("model")).lower() for row in sweep.rows]
    robots = {name for name in model_names() if name in named and isinstance(load_model(name), VlaConfig)}
    texts = (
        ROBOT_LEFT_OUT if name in robots else TRAINING_LEFT_OUT if row.settings.get("mode") == "train" else LEFT_OUT
        for name, row in zip(named, sweep.rows, strict=True)
    )
    return list(dict.fromkeys(texts))
