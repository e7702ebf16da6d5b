"""The `report` command."""

import os
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from layersim.cli.output import stdout
from layersim.cli.pages import Html, page_path, with_page
from layersim.report.comparison import print_comparison, print_tuning
from layersim.report.side_by_side import print_side_by_side
from layersim.report.sweep import print_sweep
from layersim.report.terminal import print_result
from layersim.spec.errors import LayersimError
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.saved import read_result, read_saved
from layersim.spec.results.side_by_side import SideBySide
from layersim.spec.results.step import Result
from layersim.spec.results.sweep import Sweep


def report(
    files: Annotated[list[str], Argument(metavar="FILE...", help="What a command printed with --json.")],
    kernels: Annotated[bool, Option("--kernels", help="For one run, list each op's kernels.")] = False,
    html: Html = None,
) -> None:
    """Report a saved result again, or set several saved runs side by side. The first is the baseline."""
    page = page_path(html, inputs=files)
    saved = read_saved(files[0]) if len(files) == 1 else _side_by_side(files)
    with with_page(page, saved):
        match saved:
            case Result():
                print_result(saved, stdout(), kernels)
            case Comparison():
                print_comparison(saved, stdout())
            case Tuning():
                print_tuning(saved, stdout())
            case Sweep():
                # Its files were written when it ran, not now.
                print_sweep(replace(saved, files=()), stdout())
            case SideBySide():
                print_side_by_side(saved, stdout())


def _side_by_side(files: list[str]) -> SideBySide:
    """A run is named for its file, with the folders only where two files have one name."""
    if twice := next((file for file in files if files.count(file) > 1), None):
        raise LayersimError(f"{twice} is named twice; give each run once")
    short = [os.path.basename(file) for file in files]
    names = short if len(set(short)) == len(files) else files
    return SideBySide({name: read_result(file) for name, file in zip(names, files, strict=True)})
