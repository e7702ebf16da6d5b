"""The command line: parse, call, print. Commands import their studies late, so `--help` needs no torch."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from layersim.cli import analyzing, calibrating, catalogue, questions, reporting, steps, sweeping
from layersim.cli.output import print_error
from layersim.cli.ranks import run_as_rank
from layersim.spec.errors import LayersimError
from layersim.spec.launch import launch_of

app = typer.Typer(
    help="What is a faster kernel worth in the whole model?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    steps.run,
    questions.compare,
    questions.tune,
    sweeping.bench,
    sweeping.sweep,
    analyzing.analyze,
    reporting.report,
    steps.verify,
    calibrating.calibrate,
    catalogue.show,
    catalogue.models,
    catalogue.backends,
):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if not asked:
        return
    from importlib import metadata

    try:
        typer.echo(f"layersim {metadata.version('layersim')}")
    except metadata.PackageNotFoundError:
        raise LayersimError("this copy of layersim is not installed; its version is in pyproject.toml") from None
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Torch's modules and the store stay to the end, so collecting among them, then or at exit, only costs time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        if launch := launch_of(os.environ):
            names = [command.callback.__name__ for command in app.registered_commands if command.callback]
            run_as_rank(launch, lambda: app(prog_name="layersim"), names)
        else:
            app(prog_name="layersim")
    except LayersimError as error:
        print_error(error)
        sys.exit(2)
