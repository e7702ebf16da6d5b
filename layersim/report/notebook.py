"""Answers in a notebook: a one-line `repr`, an HTML fragment, and rows for pandas."""

import html
import io
from dataclasses import fields, is_dataclass
from typing import Any

from markdown_it import MarkdownIt
from rich.console import Console

from layersim.report.layouts import headline
from layersim.report.markdown import render_markdown
from layersim.report.sweep_files import csv_record
from layersim.report.terminal.analysis import print_analysis
from layersim.report.terminal.listings import print_summary
from layersim.report.terminal.tables import MAX_WIDTH
from layersim.report.text import clip, gpu_name
from layersim.spec.errors import LayersimError
from layersim.spec.io.counts import counted
from layersim.spec.results.analysis import Analysis
from layersim.spec.results.answer import Answer, Tabular
from layersim.spec.results.comparison import Comparison, Tuning, Variant
from layersim.spec.results.layouts import LayoutRanking
from layersim.spec.results.step import Result
from layersim.spec.results.summary import ModelSummary
from layersim.spec.results.sweep import Sweep
from layersim.spec.results.verdict import Verdict, Verdicts

Record = dict[str, Any]
MOST_CHARACTERS = 300
_STEP_COLUMNS = ("gpu", "source", "total_ms", "host_ms", "step_ms", "tokens_per_s", "tokens_per_s_per_gpu", "fits")


def short_repr(answer: Answer) -> str:
    return f"<{type(answer).__name__} {clip(_gist(answer), MOST_CHARACTERS)}>"


def _gist(answer: Answer) -> str:
    assumed = ", with assumed times" if getattr(answer, "what_if", None) else ""
    match answer:
        case Result():
            origin = f"{answer.source} {'on' if answer.source == 'measured' else 'for'} {gpu_name(answer.gpu)}"
            layout = answer.parallelism.describe()
            times = f"total_ms={answer.total_ms:.5g}, step_ms={answer.step_ms:.5g}"
            return f"{answer.model}, {layout}, {answer.dtype}, {answer.mode}, {origin}{assumed}: {times}"
        case Comparison():
            return f"of {counted(len(answer.variants), 'variant')}, by GPU speedup: " + "; ".join(
                map(_outcome, answer.variants)
            )
        case Tuning():
            return f"of {counted(len(answer.ranking), 'op')}, by GPU speedup: " + "; ".join(
                map(_outcome, answer.comparison.variants)
            )
        case Sweep():
            statuses = [row.status for row in answer.rows]
            counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
            return f"{answer.name} of {counted(len(statuses), 'point')}: {counts}"
        case Analysis():
            times = f"total_ms={answer.total_ms:.5g}, unknown_ms={answer.unknown_ms:.5g}"
            return f"{clip(answer.trace, 100)}{assumed}: {times}"
        case LayoutRanking():
            return f"of {counted(len(answer.layouts), 'layout')}: {headline(answer)}"
        case ModelSummary():
            return f"{answer.model}, TP {answer.tp}, {answer.dtype}: {answer.parameters:,} parameters"
    return ", ".join(
        f"{len(value)} {name}" if isinstance(value, tuple | list | dict) else f"{name}={value!r}"
        for name, value in vars(answer).items()
    )


def _outcome(variant: Variant) -> str:
    if variant.speedup is None:
        return f"{variant.name} failed" if variant.error else variant.name
    remark = " (upper bound)" if variant.upper_bound else " (tie)" if variant.tie else ""
    return f"{variant.name} {variant.speedup:.3f}x{remark}"


def html_fragment(answer: Tabular) -> str | None:
    """Has no style sheet and no script, so it takes the notebook's theme. None makes a notebook show the `repr`."""
    console = Console(file=(text := io.StringIO()), width=MAX_WIDTH, color_system=None, force_jupyter=False)
    match answer:
        case Result() | Comparison() | Tuning() | Sweep() | LayoutRanking():
            tables = MarkdownIt("commonmark", {"html": False}).enable("table")
            return f"<div>\n{tables.render(render_markdown(answer))}</div>"
        case Verdicts():
            head = _html_row("th", ("op", "backend", "status", "error", "reason", "checked on"))
            return f"<table>\n{head}{''.join(_html_row('td', _verdict_cells(each)) for each in answer)}</table>"
        case Analysis():
            print_analysis(answer, console)
        case ModelSummary():
            print_summary(answer, console)
        case _:
            return None
    return f"<pre>{html.escape(text.getvalue())}</pre>"


def _verdict_cells(verdict: Verdict) -> tuple[str, ...]:
    error = "" if verdict.error is None else f"{verdict.error:.2g}"
    place = "" if verdict.status == "skipped" else "CPU" if verdict.on_cpu else "GPU"
    return verdict.op, verdict.backend, verdict.status, error, verdict.reason, place


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>\n"


def data_frame(answer: Tabular) -> Any:
    try:
        import pandas
    except ImportError:
        raise LayersimError("to_pandas() needs pandas; run `pip install pandas`, or use to_dict()") from None
    return pandas.DataFrame(_records(answer))


def _records(answer: Tabular) -> list[Record]:
    match answer:
        case Result() | Analysis():
            return list(map(_flat, answer.ops))
        case Verdicts():
            return list(map(_flat, answer))
        case Comparison():
            return list(map(_variant_record, answer.variants))
        case Tuning():
            return [
                {
                    "op": op.op,
                    **_flat(time),
                    "current": time.backend == op.current,
                    "fastest": time.backend == op.fastest,
                }
                for op in answer.ranking
                for time in op.times
            ]
        case Sweep():
            records = [csv_record(row, *own) for row, own in zip(answer.rows, answer.speedups(), strict=True)]
            filled = {"ms", *(name for record in records for name, value in record.items() if value is not None)}
            return [{name: value for name, value in record.items() if name in filled} for record in records]
        case LayoutRanking():
            return [layout.options | _flat(layout) for layout in answer.layouts]
        case ModelSummary():
            return [vars(block) for block in answer.blocks]
    lists = (value for value in vars(answer).values() if isinstance(value, tuple) and value and is_dataclass(value[0]))
    return list(map(_flat, next(lists, (answer,))))


def _variant_record(variant: Variant) -> Record:
    low, high = variant.interval or (None, None)
    record = _flat(variant) | {"speedup_low": low, "speedup_high": high}
    record |= {name: getattr(variant.result, name, None) for name in _STEP_COLUMNS}
    if variant.result and variant.result.serving:
        record |= _flat(variant.result.serving)
    return {name: value for name, value in record.items() if name not in ("result", "interval")}


def _flat(row: Any) -> Record:
    """The fields that hold one value each."""
    values = ((field.name, getattr(row, field.name)) for field in fields(row))
    return {name: value for name, value in values if isinstance(value, str | int | float | None)}
