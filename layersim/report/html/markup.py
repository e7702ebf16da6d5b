"""Builds HTML elements and the frame of every page. Text is always escaped, so that no name can become markup."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Union

from layersim.report.text import printable


@dataclass(frozen=True)
class Markup:
    """Finished HTML. It is not a `str`, so that unescaped text cannot be mistaken for it."""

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


def document(subject: str, headline: str, warnings: Iterable[str], *sections: Content) -> str:
    style, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With this policy, the browser blocks all network requests and all scripts except ours.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{subject} | layersim"),
        # Without an icon, a browser asks the server for one.
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup(style)),
    )
    items = [tag("li", tag("b", "Warning: "), warning) for warning in warnings]
    header = tag(
        "header",
        tag("p", tag("b", "layersim"), " ", subject, class_="subject"),
        tag("h1", headline),
        tag("ul", items, class_="warnings", aria_label="Warnings") if items else None,
    )
    body = tag("body", tag("main", header, sections), tag("script", Markup(script)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en').source}\n"


def section(key: str, title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content, class_=key)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def tabs(panels: Sequence[tuple[str, Content]], chosen: int = 0) -> Markup:
    """Shows one panel at a time. Without JavaScript, and in print, all panels are shown in order."""
    buttons = (
        tag("button", name, type="button", aria_pressed=str(index == chosen).lower())
        for index, (name, _) in enumerate(panels)
    )
    bodies = (
        tag("div", tag("h3", name, class_="panel-name"), content, class_="panel" + " chosen" * (index == chosen))
        for index, (name, content) in enumerate(panels)
    )
    return tag("div", tag("div", buttons, class_="choices"), bodies, class_="tabs")
