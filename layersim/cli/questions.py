"""Commands that set backends against each other: `compare` and `tune`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, progress, stdout
from layersim.cli.pages import Html, page_path, with_page
from layersim.report.comparison import print_comparison, print_tuning
from layersim.spec.models.catalog import load_model


@o.with_step_options
def compare(
    model: o.Model,
    tp: o.TpList = None,
    backend: o.Backends = None,
    what_if: o.WhatIf = None,
    rounds: Annotated[int, Option(help="How often each variant is measured.")] = 3,
    html: Html = None,
    json: o.Json = False,
    **step: Any,
) -> None:
    """Set a kernel's speedup beside the model's.

    Give a list, as in --backend gdn=fla,flashinfer. The first variant is the baseline.

    Lists also go with --tp, --dtype, --mixer, --ssd-chunk, --preset, --gates, --routing, --host-us and --what-if.
    """
    page = page_path(html, inputs=[model])
    listable = ("dtype", "mixer", "ssd_chunk", "preset", "gates", "routing", "host_us")
    lists = {name: o.listed(step[name]) for name in listable if step[name] is not None}
    with progress() as update:
        comparison = layersim.compare(
            model,
            tp=o.counts("--tp", tp) or None,
            backends=o.listed_pairs("--backend", backend, "gdn=fla,flashinfer"),
            what_if=o.listed_pairs("--what-if", what_if, "gdn=2.5x"),
            rounds=rounds,
            progress=update,
            **(step | lists),
        )
    with with_page(page, comparison):
        if json:
            print_json(comparison.to_dict())
        else:
            print_comparison(comparison, stdout())


@o.with_step_options
def tune(
    model: o.Model,
    backend: o.Backends = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="By default a new file, MODEL-tpN-fastest.yaml.")
    ] = None,
    html: Html = None,
    json: o.Json = False,
    **step: Any,
) -> None:
    """Find the fastest backend for each op, and write them as a preset file."""
    path = output or _unused_name(f"{load_model(model, dtype_given=True).name}-tp{step['tp'] or 1}-fastest")
    page = page_path(html, inputs=[model, str(path)])
    backends = o.pairs("--backend", backend, "gdn=fla")
    with progress() as update:
        tuning = layersim.tune(model, output=path, backends=backends, progress=update, **step)
    with with_page(page, tuning):
        if json:
            print_json(tuning.to_dict())
        else:
            print_tuning(tuning, stdout())


def _unused_name(stem: str) -> Path:
    """A preset that the user has edited is not overwritten unasked."""
    nameable = os.fsdecode(stem.encode(sys.getfilesystemencoding(), "replace"))
    stem = re.sub(r"[^\w.-]+", "-", nameable).lstrip(".-")
    path, number = Path(f"{stem}.yaml"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.yaml")
    return path
