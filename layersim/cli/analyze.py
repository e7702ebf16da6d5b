"""The `analyze` command."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_answer, progress
from layersim.report.terminal.analysis import print_analysis


def analyze(
    trace: Annotated[str, Argument(help="A PyTorch profiler trace, plain or gzip.")],
    steps: Annotated[int | None, Option(metavar="N", help="Divide all figures by this many steps.")] = None,
    gpu_index: Annotated[int | None, Option(metavar="N", help="Which GPU, if the trace holds several.")] = None,
    against: Annotated[str | None, Option(metavar="FILE", help="Set beside the output of `run --json`.")] = None,
    what_if: Annotated[
        list[str] | None, Option(metavar="OP=GAIN", help="Assume an op is faster, as gdn=2.5x. Repeatable.")
    ] = None,
    kernels: o.Kernels = False,
    json: o.Json = False,
) -> None:
    """Say where the time of a profiler trace went, op by op."""
    gains = o.pairs("--what-if", what_if, "gdn=2.5x")
    with progress() as update:
        update(f"reading {trace}")
        analysis = layersim.analyze(trace, steps=steps, gpu_index=gpu_index, what_if=gains, against=against)
    print_answer(analysis, partial(print_analysis, kernels=kernels), json)
