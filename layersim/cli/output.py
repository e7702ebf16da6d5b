"""Answers go to stdout; progress and errors go to stderr."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from layersim.report.detail import DEFAULT, Detail
from layersim.report.terminal.tables import MAX_WIDTH
from layersim.report.text import printable
from layersim.spec.errors import LayersimError, inside
from layersim.spec.io.own_files import PAGE
from layersim.spec.request.torchrun import launch_of
from layersim.spec.results.answer import plain

Report = Callable[[Any, Console], None]

LOG_EVERY_S = 10.0

_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".gz")
_WRITE_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Escapes what the locale cannot encode, and exits with a message if the output cannot be written."""
    # A stream that the shell closed is None.
    sys.stdout, sys.stderr = (stream or open(os.devnull, "w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        # Python flushes stdout again at exit, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(1)
        with suppress(OSError):
            print_error(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        sys.exit(2)


def stdout() -> Console:
    return Console(width=None if sys.stdout.isatty() else MAX_WIDTH, highlight=False)


def check_format(as_json: bool, markdown: bool) -> None:
    """A command calls this before its work begins."""
    if as_json and markdown:
        raise LayersimError("give only one of --json and --markdown; `layersim report --markdown` reads saved JSON")


def print_answer(
    answer: Any,
    print_report: Report,
    as_json: bool = False,
    page: Path | None = None,
    written: Iterable[str] = (),
    markdown: bool = False,
    detail: Detail = DEFAULT,
) -> None:
    """Prints the answer as JSON, as Markdown or with `print_report`. `detail` is for Markdown and the page.

    The page is written even if printing fails, as with a closed pipe.
    """
    try:
        if as_json:
            print(json.dumps(plain(answer), indent=2, allow_nan=False))
        elif markdown:
            from layersim.report.markdown import render_markdown

            print(render_markdown(answer, detail), end="")
        else:
            print_report(answer, stdout())
        for path in written:
            print_written(path)
    finally:
        if page:
            from layersim.report.html import render_page

            with inside("--html"):
                PAGE.write(page, render_page(answer, detail).encode())
            print_written(page)


def print_written(path: str | os.PathLike[str]) -> None:
    print(f"wrote {printable(os.fspath(path))}", file=sys.stderr)


def print_error(error: Exception | str, file: TextIO | None = None) -> None:
    print("error:", "\n".join(map(printable, str(error).splitlines())), file=file or sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows progress as a spinner on a terminal, and as a line every few seconds in a log."""
    start = logged = time.monotonic()

    def line(status: str) -> str:
        return f"{time.monotonic() - start:.0f} s: {printable(status)}"

    def log(status: str) -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_EVERY_S:
            logged = time.monotonic()
            print(line(status), file=sys.stderr, flush=True)

    # torchrun can kill a rank at any moment, and a spinner would then leave the cursor hidden.
    if not sys.stderr.isatty() or launch_of(os.environ):
        yield log
        return
    with Console(stderr=True).status("") as spinner:
        yield lambda status: spinner.update(Text(line(status)))


def page_path(html: str | None, inputs: Sequence[str] = ()) -> Path | None:
    """Checks the path of `--html` before the work begins. Under torchrun, only rank 0 writes the page."""
    if html is None or ((launch := launch_of(os.environ)) and launch.rank > 0):
        return None
    with inside("--html"):
        if any(os.path.abspath(file) == os.path.abspath(html) for file in inputs):
            raise LayersimError(f"{html!r} is also an input; choose another name")
        # The same command may be about to write a data file of this name, as with `--json > FILE`.
        if (path := PAGE.check(html)).suffix.lower() in _DATA_SUFFIXES:
            raise LayersimError(f"a page must not take the place of a {path.suffix} file; name it as report.html")
    return path
