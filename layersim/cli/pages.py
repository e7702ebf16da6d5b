"""The `--html` option: its path is checked before the work, and its page written after."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from layersim.cli.output import print_written
from layersim.report.html import Reportable, render_page
from layersim.spec.errors import LayersimError, inside
from layersim.spec.io.own_files import PAGE
from layersim.spec.request.torchrun import launch_of

Html = Annotated[str | None, Option(metavar="FILE", help="Also write the report as one page that works offline.")]

_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".gz")
"""The same command may be about to write such a file, as with `--json > FILE`."""


def page_path(html: str | None, inputs: Sequence[str] = ()) -> Path | None:
    if html is None or ((launch := launch_of(os.environ)) and launch.rank > 0):
        return None
    with inside("--html"):
        if any(os.path.abspath(file) == os.path.abspath(html) for file in inputs):
            raise LayersimError(f"{html!r} is also an input; choose another name")
        if (path := PAGE.check(html)).suffix.lower() in _DATA_SUFFIXES:
            raise LayersimError(f"a page must not take the place of a {path.suffix} file; name it as report.html")
    return path


@contextmanager
def with_page(path: Path | None, answer: Reportable) -> Iterator[None]:
    """Writes the page after the answer is printed, and also if printing it fails, as with a closed pipe."""
    try:
        yield
    finally:
        if path:
            with inside("--html"):
                PAGE.write(path, render_page(answer).encode())
            print_written(path)
