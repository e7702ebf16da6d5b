"""Commands that run one thing: `run` and `verify`."""

import glob
import os
from typing import Annotated, Any

import typer

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, print_written, progress, stdout
from layersim.cli.pages import Html, page_path, with_page
from layersim.report.listings import print_verdicts
from layersim.report.terminal import print_result
from layersim.spec.results.step import plain


@o.with_step_options
def run(
    model: o.Model,
    backend: o.Backends = None,
    what_if: o.WhatIf = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="List each op's kernels.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="DIR", help="Write a labelled profiler trace.")] = None,
    html: Html = None,
    json: o.Json = False,
    **step: Any,
) -> None:
    """Time one step, and say where the time goes."""
    page = page_path(html, inputs=[model])
    backends, gains = o.pairs("--backend", backend, "gdn=fla"), o.pairs("--what-if", what_if, "gdn=2.5x")
    earlier = _traces_in(trace)
    with progress() as update:
        result = layersim.simulate(model, backends=backends, what_if=gains, trace=trace, progress=update, **step)
    with with_page(page, result):
        if json:
            print_json(result.to_dict())
        else:
            print_result(result, stdout(), kernels)
        for path in sorted(_traces_in(trace) - earlier):
            print_written(path)


def _traces_in(folder: str | None) -> set[str]:
    """A trace takes its folder's first free number, so its name is known only afterwards."""
    if folder is None:
        return set()
    return set(glob.glob(os.path.join(glob.escape(os.path.abspath(os.path.expanduser(folder))), "*.pt.trace.json.gz")))


def verify(
    model: Annotated[
        str | None,
        typer.Argument(
            help="Whose sizes to use: by default qwen35-122b at TP 4 and three robot models, or tiny on a CPU."
        ),
    ] = None,
    tp: o.Tp = None,
    ep: o.Ep = False,
    dtype: Annotated[str | None, typer.Option(help="By default all on a GPU, or the model's own.")] = None,
    mixer: o.Mixer = None,
    mode: Annotated[str, typer.Option(help="prefill, or train to check every gradient too.")] = "prefill",
    op: Annotated[list[str] | None, typer.Option(help="Check every backend of this op. Repeatable.")] = None,
    backend: o.Backends = None,
    device: o.Device = None,
    timeout: o.Timeout = None,
    json: o.Json = False,
) -> None:
    """Check backends against their references. Exits 1 if one fails."""
    named = o.listed_pairs("--backend", backend, "gdn=fla,flashinfer")
    with progress() as update:
        verdicts = layersim.verify(
            model,
            tp=tp,
            ep=ep,
            dtype=dtype,
            mixer=mixer,
            mode=mode,
            ops=op or (),
            backends=named,
            device=device,
            timeout=timeout,
            progress=update,
        )
    if json:
        print_json(plain(verdicts))
    else:
        print_verdicts(verdicts, stdout())
    if any(verdict.status == "failed" for verdict in verdicts):
        raise typer.Exit(1)
