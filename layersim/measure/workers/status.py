"""What a job is doing now. The parent shows it as progress, and names it if the job never ends."""

from collections.abc import Callable

_current = "starting"
_listeners: list[Callable[[str], None]] = []


def listen(listener: Callable[[str], None]) -> None:
    _listeners.append(listener)


def announce(doing: str) -> None:
    """`doing` completes the sentence "out of memory while ..."."""
    global _current
    _current = doing
    for listener in _listeners:
        listener(doing)


def current() -> str:
    return _current
