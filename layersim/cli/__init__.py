"""The command line, with one file for each command. Studies are imported late, so `--help` needs no torch."""

import os
import sys
from collections.abc import Callable
from copy import copy
from typing import Annotated

import typer

from layersim.cli import (
    analyze,
    backends,
    bench,
    calibrate,
    compare,
    lists,
    models,
    new_kernel,
    plan,
    report,
    run,
    show,
    sweep,
    tune,
    verify,
)
from layersim.cli.output import print_error
from layersim.cli.torchrun import run_as_rank
from layersim.spec.errors import LayersimError
from layersim.spec.request.torchrun import launch_of

app = typer.Typer(
    help="What is a faster kernel worth in the whole model?",
    epilog="Example: layersim run qwen35-27b --gpu h200",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_EXAMPLES: dict[Callable[..., None], str] = {
    run.run: "qwen35-122b --tp 4 --seqlens 4x8192 --gpu h200",
    compare.compare: "qwen35-27b --backend gdn=fla,flashinfer --gpu h200",
    plan.plan: "qwen35-122b --gpus 8 --tpot 30 --gpu h200",
    tune.tune: "qwen35-27b --gpu h200 -o fastest.yaml",
    bench.bench: "gdn --model qwen35-27b --backend fla,flashinfer",
    sweep.sweep: "qwen35-prefill --only model=qwen35-9b --gpu h200",
    analyze.analyze: "trace.json.gz --kernels",
    report.report: "before.json after.json --html report.html",
    verify.verify: "--op swiglu",
    new_kernel.new_kernel: "conv+gdn_inputs --model qwen35-122b --tp 4",
    calibrate.calibrate: "qwen35-2b --tp 1 --dry-run --gpu h100",
    show.show: "qwen35-122b --tp 4",
    models.models: "--json",
    backends.backends: "--json",
}
for _command, _arguments in _EXAMPLES.items():
    _name = _command.__name__.replace("_", "-")
    _kind = lists.CommandWithEpList if _name in ("run", "compare") else None
    app.command(_name, cls=_kind, epilog=f"Example: layersim {_name} {_arguments}")(_command)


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


def _only(names: list[str]) -> typer.Typer:
    """Typer builds the options of every command that it has, so it gets only the one that is asked for."""
    own = copy(app)
    own.registered_commands = [
        each for each in app.registered_commands if each.name in names
    ] or app.registered_commands
    return own


def main() -> None:
    try:
        if launch := launch_of(os.environ):
            names = [command.name for command in app.registered_commands if command.name]
            run_as_rank(launch, lambda: app(prog_name="layersim"), names)
        else:
            _only(sys.argv[1:2])(prog_name="layersim")
    except LayersimError as error:
        print_error(error)
        sys.exit(2)
