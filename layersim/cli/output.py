"""Answers go to stdout; progress and errors go to stderr."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from layersim.report.tables import MAX_WIDTH
from layersim.report.text import printable
from layersim.spec.request.torchrun import launch_of

LOG_EVERY_S = 10.0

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
        # Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            sys.exit(1)
        with suppress(OSError):
            print_error(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        sys.exit(2)


def stdout() -> Console:
    return Console(width=None if sys.stdout.isatty() else MAX_WIDTH, highlight=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_written(path: str | os.PathLike[str]) -> None:
    print(f"wrote {printable(os.fspath(path))}", file=sys.stderr)


def print_error(error: Exception | str, file: TextIO | None = None) -> None:
    print("error:", "\n".join(map(printable, str(error).splitlines())), file=file or sys.stderr, flush=True)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; in a log, a line every few seconds."""
    start = logged = time.monotonic()

    def line(status: str) -> str:
        return f"{time.monotonic() - start:.0f} s: {printable(status)}"

    def log(status: str) -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_EVERY_S:
            logged = time.monotonic()
            print(line(status), file=sys.stderr, flush=True)

    # A rank can be ended at any moment, which would leave a spinner's cursor hidden.
    if not sys.stderr.isatty() or launch_of(os.environ):
        yield log
        return
    with Console(stderr=True).status("") as spinner:
        yield lambda status: spinner.update(Text(line(status)))
