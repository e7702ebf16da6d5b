"""Reads a CSV file as spreadsheets and pandas save it."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.files import not_text, read_bytes

MAX_BYTES = 2**22
SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Table:
    titles: tuple[str, ...]
    """The header's cells as they are written."""
    rows: dict[int, tuple[str, ...]]
    """The cells of each row that is not empty, by its line number. Every row is as wide as the header."""
    separator: str
    overlong: frozenset[int]
    """The lines that had more cells than the header. Those cells were empty."""


def column_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def read_table(path: str, required: Collection[str]) -> Table:
    """The header is the first row that has one of the `required` columns. The rows above it are titles."""
    raw = read_bytes(path, MAX_BYTES)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise not_text(path, error.start) from None
    with inside(path):
        for separator in SEPARATORS:
            rows = _rows(text, separator)
            for _, cells in rows:
                if sum(map(bool, cells)) > 1 and any(column_name(cell) in required for cell in cells):
                    body, width = dict(_body(rows, cells)), len(cells)
                    overlong = frozenset(line for line, own in body.items() if len(own) > width)
                    padded = {line: (own + ("",) * width)[:width] for line, own in body.items()}
                    return Table(cells, padded, separator, overlong)
        if not text.strip():
            raise LayersimError("the file is empty")
        raise LayersimError(
            f"no row is a header with a column named {listing(required)}; name the columns as "
            "`layersim bench OP --model MODEL --dry-run` does, and separate them with commas, semicolons or tabs"
        )


def _rows(text: str, separator: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, tuple(" ".join(cell.split()) for cell in cells)
    except csv.Error as error:
        raise LayersimError(f"line {reader.line_num}: {error}") from None


def _body(
    rows: Iterator[tuple[int, tuple[str, ...]]], titles: tuple[str, ...]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Leaves out empty rows, comments, and the repeated header of files that were joined."""
    width = max(at for at, title in enumerate(titles) if title) + 1
    for line, cells in rows:
        if not any(cells) or cells[0].startswith("#") or cells == titles:
            continue
        if any(cells[width:]):
            raise LayersimError(
                f"line {line} has more cells than the header has names; name every column, and write a number "
                "such as 95,5 as 95.5 or in quotes"
            )
        yield line, cells
