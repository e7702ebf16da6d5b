"""The `backends` command."""

from layersim.cli import options as o
from layersim.cli.output import print_answer, progress
from layersim.report.terminal.listings import print_backends


def backends(json: o.Json = False) -> None:
    """List the backends, whether each can run here, and if not, why."""
    from layersim.studies.show import list_backends

    with progress() as update:
        found = list_backends(update)
    print_answer(found, print_backends, json)
