"""The `tune` command."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import page_path, print_answer, progress
from layersim.report.terminal.comparison import print_tuning
from layersim.spec.models.catalog import load_model


@o.with_step_options()
def tune(
    model: o.Model,
    backend: o.Backends = None,
    save: Annotated[
        str | None, Option("--save", "-o", metavar="FILE", help="By default a new file, MODEL-tpN-fastest.yaml.")
    ] = None,
    output: Annotated[
        str | None, Option(help="With --mode serve, each answer's tokens, or a range (820-1228). Otherwise as --save.")
    ] = None,
    html: o.Html = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Find the fastest backend for each op, and write them as a preset file."""
    from layersim.studies.tune import file_and_length

    file, length = file_and_length(save or None, output or None, options["mode"])
    path = file or _unused_name(f"{load_model(model, dtype_given=True).name}-tp{options['tp'] or 1}-fastest")
    page = page_path(html, inputs=[model, str(path)])
    backends = o.pairs("--backend", backend, "gdn=fla")
    with progress() as update:
        tuning = layersim.tune(model, save=path, output=length, backends=backends, progress=update, **options)
    print_answer(tuning, print_tuning, json, page)


def _unused_name(stem: str) -> Path:
    """Chooses a file name that is not taken, because the user may have edited an earlier preset."""
    nameable = os.fsdecode(stem.encode(sys.getfilesystemencoding(), "replace"))
    stem = re.sub(r"[^\w.-]+", "-", nameable).lstrip(".-")
    path, number = Path(f"{stem}.yaml"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.yaml")
    return path
