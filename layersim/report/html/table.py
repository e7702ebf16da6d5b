"""Tables that can be sorted by any column, with rows that expand to show their children."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from layersim.report.html.markup import Content, Markup, tag
from layersim.report.text import Number


@dataclass(frozen=True)
class Cell:
    content: Content
    title: str | None = None
    span: int = 1
    style: str | None = None
    """A class of the style sheet."""


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell | str]
    children: Sequence["Row"] = ()
    style: str | None = None


def table(headers: Sequence[str], lines: Iterable[Row | Sequence[str]], sorted_by: str | None = None) -> Markup:
    """A header that starts with `>` heads a column of numbers. Columns with nothing in them are left out."""
    rows = [line if isinstance(line, Row) else Row(line) for line in lines]
    kept = [index for index in range(len(headers)) if any(_cell(row.cells[index]).content for row in rows)]
    heads = (
        tag(
            "th",
            tag("button", headers[index].removeprefix(">"), type="button"),
            scope="col",
            class_="number" if headers[index].startswith(">") else None,
            data_column=index,
            aria_sort="descending" if headers[index] == sorted_by else None,
        )
        for index in kept
    )
    # A row and its children share a body, so that sorting moves them together.
    bodies = (
        tag("tbody", _row(row, headers, kept, row.style), (_row(each, headers, kept, "child") for each in row.children))
        for row in rows
    )
    return tag("div", tag("table", tag("thead", tag("tr", heads)), bodies, class_="sortable"), class_="scroll")


def _cell(cell: Cell | str) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell


def _row(row: Row, headers: Sequence[str], kept: list[int], style: str | None) -> Markup:
    cells, start = [], 0
    for cell in map(_cell, row.cells):
        if span := sum(start <= index < start + cell.span for index in kept):
            content = cell.content
            if row.children and not start:
                content = tag("button", content, type="button", class_="opener", aria_expanded="false")
            styles = " ".join(filter(None, ["number" * headers[start].startswith(">"), cell.style]))
            key = f"{cell.content.value:.9g}" if isinstance(cell.content, Number) else None
            shape: dict[str, str | int | None] = {"class_": styles or None, "colspan": span if span > 1 else None}
            cells.append(tag("td", content, **shape, title=cell.title, data_column=start, data_key=key))
        start += cell.span
    return tag("tr", cells, class_=style)
