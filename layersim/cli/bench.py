"""The `bench` command."""

import sys
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Context, Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import check_format, page_path, print_written, progress
from layersim.cli.sweep import print_outcome
from layersim.report.terminal.sweep import print_bench, print_plan
from layersim.report.terminal.tables import MAX_WIDTH
from layersim.report.text import printable
from layersim.spec.scenarios.settings import STEP_OPTIONS

NEXT_STEP = (
    "Fill in time_us, the microseconds of one call, and give the file as --timings FILE to `run` or `compare`, "
    "with the same options."
)


@o.with_step_options("tp", "ep", "dtype", "gates", "seed", "gpu", "device", "timeout", *STEP_OPTIONS)
def bench(
    context: Context,
    op: Annotated[str, Argument(help="An op from `layersim backends`.")],
    backend: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="By default all. A name may be module:function or file.py:function."),
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=SIZE", help="Repeatable, as hidden=4096. Replaces the model's size.")
    ] = None,
    model: Annotated[str | None, Option(help="Take the sizes from this model's calls of the op.")] = None,
    seqlens: Annotated[
        str | None, Option(help="As 8192 (the default), 8k, 4x8192 or 28672+4096. For a decode op, the contexts.")
    ] = None,
    batch: Annotated[int | None, Option(parser=o.batch_count, metavar="N", help="Repeat the list of lengths.")] = None,
    split: Annotated[int | None, Option(help="Cut the tokens into this many seeded random sequences.")] = None,
    prefix: Annotated[str | None, Option(help="Cached tokens of each sequence. --seqlens include them.")] = None,
    passes: Annotated[str, Option("--pass", help="forward, backward (alone) or forward+backward.")] = "forward",
    graphs: Annotated[bool, Option(help="Replay the calls from a CUDA graph.")] = False,
    mode: Annotated[str | None, Option(help="With --dry-run, the step: prefill, decode, serve or train.")] = None,
    out: Annotated[
        str | None,
        Option("--out", "-o", metavar="DIR", help="Save points, tables and plots. With --dry-run, also FILE.csv."),
    ] = None,
    plot: o.Plot = "png",
    fresh: o.Fresh = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the points and stop. With --model, print the CSV that --timings takes.")
    ] = False,
    html: o.Html = None,
    json: o.Json = False,
    markdown: o.Markdown = False,
    **options: Any,
) -> None:
    """Time one op alone, with its backends side by side. Exits 1 if one fails, or was named and cannot run."""
    # `--backend gdn=fla` is how the other commands spell it.
    names = [name for item in backend or () for name in o.listed(item.removeprefix(f"{op}="))]
    check_format(json, markdown)
    page = page_path(html)
    # The other options have the names of `layersim.bench`'s keywords.
    own = "backend", "dim", "html", "json", "markdown"
    options = {name: value for name, value in context.params.items() if name not in own}
    with progress() as update:
        result = layersim.bench(backends=names, dims=o.pairs("--dim", dim, "hidden=4096"), progress=update, **options)
    if result.shapes_csv and not (result.files or json or markdown):
        # Only the CSV goes to stdout, so that it can be redirected into a file.
        print_plan(result, Console(stderr=True, width=None if sys.stderr.isatty() else MAX_WIDTH, highlight=False))
        print(result.shapes_csv, end="", flush=True)
    else:
        print_outcome(result, print_bench, dry_run, json, page, must_run=bool(names), markdown=markdown)
    for warning in result.warnings if dry_run else ():
        print("warning:", printable(warning), file=sys.stderr)
    if result.shapes_csv and not (json or markdown):
        print(NEXT_STEP, file=sys.stderr)
    for path in result.files if dry_run else ():
        print_written(path)
