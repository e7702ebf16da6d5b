"""The errors that users see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class LayersimError(Exception):
    """Bad input or a failed measurement. The message names the cause and, where there is one, a way out."""


@contextmanager
def inside(where: str) -> Iterator[None]:
    """Puts a file's name or a key before the message of an error."""
    try:
        yield
    except LayersimError as error:
        raise LayersimError(f"{where}: {error}") from None


def listing(choices: Iterable[object], last: str = "or") -> str:
    """`1, 2 or 4`."""
    *head, tail = [str(choice) for choice in choices]
    return f"{', '.join(head)} {last} {tail}" if head else tail


def unknown(kind: str, name: str, choices: Iterable[str]) -> LayersimError:
    """The error for a name that is none of `choices`."""
    valid = list(choices)
    close = get_close_matches(name.lower(), valid, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return LayersimError(f"unknown {kind} {name!r}{hint}; use {listing(valid)}")
