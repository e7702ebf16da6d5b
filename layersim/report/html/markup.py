"""Elements whose text and attributes are always escaped, so that no name can become markup."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Union

from layersim.report.text import printable


@dataclass(frozen=True)
class Markup:
    """Finished HTML. It is no `str`, so text cannot be mistaken for it."""

    source: str


Content = Union[Markup, str, None, Iterable["Content"]]  # noqa: UP007

_VOID = ("meta", "link")


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` is written as `class` and `data_key` as `data-key`. An attribute that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{_source(content)}</{name}>"))


def percent(fraction: float) -> str:
    return f"{fraction * 100:.2f}%"


def _source(content: Content) -> str:
    if content is None:
        return ""
    if isinstance(content, Markup):
        return content.source
    return _text(content) if isinstance(content, str) else "".join(map(_source, content))


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))
