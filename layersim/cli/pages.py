"""The `--html` option: its path is checked before the work, and its page written after."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from layersim.cli.output import print_written
from layersim.report.html import Reportable, render_page
from layersim.spec.errors import LayersimError
from layersim.spec.folders import make_writable, write_whole
from layersim.spec.launch import launch_of

Html = Annotated[str | None, Option(metavar="FILE", help="Also write the report as one page that works offline.")]

_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".gz")
"""`report --html *.json` would otherwise write the page over the first result."""


def page_path(html: str | None, inputs: Sequence[str] = ()) -> Path | None:
    if html is None or ((launch := launch_of(os.environ)) and launch.rank > 0):
        return None
    try:
        # Replacing a link would leave the file that it names as it was.
        path = Path(os.path.realpath(os.path.expanduser(html)))
        problem = _problem(html, path, inputs)
    except OSError as error:
        problem = f"cannot write there ({error.strerror})"
    except ValueError:
        problem = "it is not a path"
    if problem:
        raise LayersimError(f"--html {html!r}: {problem}; name a file that can be written, as report.html")
    return path


def _problem(html: str, path: Path, inputs: Sequence[str]) -> str | None:
    if not html.strip():
        return "it is empty"
    if html.endswith(os.sep) or path.is_dir():
        return "it names a folder"
    if path.suffix.lower() in _DATA_SUFFIXES:
        return f"a page must not take the place of a {path.suffix} file"
    if any(os.path.realpath(os.path.expanduser(file)) == str(path) for file in inputs):
        return "it is also an input"
    if not path.parent.is_dir():
        return "its folder does not exist"
    if os.path.lexists(path) and not stat.S_ISREG(path.stat().st_mode):
        return "it is not an ordinary file"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    make_writable(path.parent)
    return None


@contextmanager
def with_page(path: Path | None, answer: Reportable) -> Iterator[None]:
    """Goes around the printing of an answer, so that neither a full disk nor a closed pipe loses both."""
    try:
        yield
    finally:
        if path:
            try:
                write_whole(path, render_page(answer).encode())
            except OSError as error:
                raise LayersimError(f"--html: cannot write {path} ({error.strerror}); try another place") from None
            print_written(path)
