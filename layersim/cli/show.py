"""The `show` command."""

from typing import Any

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_answer
from layersim.report.terminal.listings import print_summary


@o.with_step_options("tp", "ep", "seqlens", "batch", "dtype", "views", "mixer")
def show(model: o.Model, json: o.Json = False, **options: Any) -> None:
    """Show the shapes, parameters and memory of one rank."""
    print_answer(layersim.show(model, **options), print_summary, json)
