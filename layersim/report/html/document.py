"""The frame of every page."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from layersim.report.html.markup import Content, Markup, tag


def document(subject: str, answer: str, warnings: Iterable[str], *sections: Content) -> str:
    style, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser itself then refuses every request, and every script but ours.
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
        tag("h1", answer),
        tag("ul", items, class_="warnings", aria_label="Warnings") if items else None,
    )
    body = tag("body", tag("main", header, sections), tag("script", Markup(script)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en').source}\n"


def section(key: str, title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content, class_=key)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def tabs(panels: Sequence[tuple[str, Content]], chosen: int = 0) -> Markup:
    """One panel at a time. Without the script, and on paper, all of them follow each other."""
    buttons = (
        tag("button", name, type="button", aria_pressed=str(index == chosen).lower())
        for index, (name, _) in enumerate(panels)
    )
    bodies = (
        tag("div", tag("h3", name, class_="panel-name"), content, class_="panel" + " chosen" * (index == chosen))
        for index, (name, content) in enumerate(panels)
    )
    return tag("div", tag("div", buttons, class_="choices"), bodies, class_="tabs")
