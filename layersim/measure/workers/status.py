"""What a job is doing now. The parent shows it as progress, and names it if the job never ends."""

from collections.abc import Callable

_current = "starting"
listeners: list[Callable[[str], None]] = []


def announce(doing: str) -> None:
    """`doing` completes the sentence "out of memory while ..."."""
    global _current
    _current = doing
    for listener in listeners:
        listener(doing)


def current() -> str:
    return _current
