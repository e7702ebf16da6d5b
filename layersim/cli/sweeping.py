"""The `sweep` and `bench` commands."""

from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, progress, stdout
from layersim.cli.pages import Html, page_path, with_page
from layersim.report.sweep import print_bench, print_plan, print_sweep
from layersim.spec.results.sweep import Sweep
from layersim.spec.scenarios.files import scenario_names

Plot = Annotated[str, Option(help="The plots' format: png, svg or none.")]
Fresh = Annotated[bool, Option("--fresh", help="Measure saved points again.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the points and stop.")]


def sweep(
    scenario: Annotated[str, Argument(help=f"A YAML file, or one of {', '.join(scenario_names())}.")],
    only: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="Repeatable. Keep the points with these labels or values.")
    ] = None,
    out: Annotated[
        str | None, Option("--out", "-o", metavar="DIR", help="For points, tables and plots (sweeps/NAME-GPU).")
    ] = None,
    plot: Plot = "png",
    fresh: Fresh = False,
    dry_run: DryRun = False,
    gpu: o.Gpu = None,
    device: o.Device = None,
    timeout: o.Timeout = None,
    html: Html = None,
    json: o.Json = False,
) -> None:
    """Run a grid over models or ops, workloads and backends. Resumes where it stopped. Exits 1 if a point fails."""
    page = page_path(html, inputs=[scenario])
    with progress() as update:
        result = layersim.sweep(
            scenario,
            only=o.listed_pairs("--only", only, "backend=fla,flash_qla"),
            out=out,
            plot=plot,
            fresh=fresh,
            dry_run=dry_run,
            gpu=gpu,
            device=device,
            timeout=timeout,
            progress=update,
        )
    with with_page(None if dry_run else page, result):
        _answer(result, print_sweep, dry_run, json, ("failed",))


def bench(
    op: Annotated[str, Argument(help="An op from `layersim backends`.")],
    backend: Annotated[
        list[str] | None, Option(metavar="A,B", help="By default all. A name may be package.module:function.")
    ] = None,
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=SIZE", help="Repeatable, as hidden=4096. Replaces the model's size.")
    ] = None,
    model: Annotated[str | None, Option(help="Take the sizes from this model's calls of the op.")] = None,
    tp: o.Tp = None,
    ep: o.Ep = False,
    dtype: o.Dtype = None,
    seqlens: Annotated[str | None, Option(help="As 8192 (the default), 8k, 4x8192 or 28672+4096.")] = None,
    batch: Annotated[int | None, Option(parser=o.batch_count, metavar="N", help="Repeat the list of lengths.")] = None,
    split: Annotated[int | None, Option(help="Cut the tokens into this many seeded random sequences.")] = None,
    prefix: Annotated[str | None, Option(help="Tokens that each sequence has before the new ones.")] = None,
    passes: Annotated[str, Option("--pass", help="forward, backward (alone) or forward+backward.")] = "forward",
    graphs: Annotated[bool, Option(help="Replay the calls from a CUDA graph.")] = False,
    gates: o.Gates = "init",
    seed: o.Seed = 0,
    out: Annotated[str | None, Option("--out", "-o", metavar="DIR", help="Save points, tables and plots.")] = None,
    plot: Plot = "png",
    fresh: Fresh = False,
    dry_run: DryRun = False,
    gpu: o.Gpu = None,
    device: o.Device = None,
    timeout: o.Timeout = None,
    html: Html = None,
    json: o.Json = False,
) -> None:
    """Time one op alone, with its backends side by side. Exits 1 if one fails, or was named and cannot run."""
    # `--backend gdn=fla` is how the other commands spell it.
    names = [name for item in backend or () for name in o.listed(item.removeprefix(f"{op}="))]
    page = page_path(html)
    with progress() as update:
        result = layersim.bench(
            op,
            backends=names,
            dims=o.pairs("--dim", dim, "hidden=4096"),
            model=model,
            tp=tp,
            ep=ep,
            dtype=dtype,
            seqlens=seqlens,
            batch=batch,
            split=split,
            prefix=prefix,
            passes=passes,
            graphs=graphs,
            gates=gates,
            seed=seed,
            out=out,
            plot=plot,
            fresh=fresh,
            dry_run=dry_run,
            gpu=gpu,
            device=device,
            timeout=timeout,
            progress=update,
        )
    with with_page(None if dry_run else page, result):
        _answer(result, print_bench, dry_run, json, ("failed", "skipped") if names else ("failed",))


def _answer(
    result: Sweep, report: Callable[[Sweep, Console], None], dry_run: bool, json: bool, bad: tuple[str, ...]
) -> None:
    if json and dry_run:
        keys = ("labels", "backend", "settings", "tokens", "reason")
        print_json([{key: getattr(row, key) for key in keys} for row in result.rows])
    elif json:
        print_json(result.to_dict())
    else:
        (print_plan if dry_run else report)(result, stdout())
    if not dry_run and any(row.status in bad for row in result.rows):
        raise typer.Exit(1)
