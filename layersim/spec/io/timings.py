"""The file of `--timings`: a kernel's own benchmark, with a row for each shape. See docs/reference/what-if.md."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from layersim.spec.errors import LayersimError, inside, listing
from layersim.spec.io.counts import shown, whole_number
from layersim.spec.io.durations import decimal_mark, duration_ms, split_unit, unit_of_title
from layersim.spec.io.own_files import FileKind
from layersim.spec.io.tables import Table, column_name, read_table
from layersim.spec.request.workload import MAX_SEQUENCES

OP, PASS, TOKENS, SEQLENS, PREFIXES, TIME = "op", "pass", "tokens", "seqlens", "prefixes", "time_us"
BLANK_TIMINGS = FileKind("table of shapes without times", rb"op,[\w,.]+,time_us\n([\w,+]+,\n)+\Z")

Size = int | tuple[int, ...]
"""`seqlens` and `prefixes` have a number for each sequence."""

COUNTS = ("sequences", "batch")
"""An author's own benchmark may give the number of sequences under these names."""
WORKLOAD = (OP, PASS, TOKENS, SEQLENS, PREFIXES, "prefix", *COUNTS)
"""The columns that mean the same for every op."""

_SUMMARIES = ("total", "sum", "mean", "average")
_PLAIN_TIME = re.compile(r"(time|latency|duration|runtime)([\W_]+(in[\W_])?[^\W\d_]+\W*)?")
_SPREAD = re.compile(r"(?<![a-z])(std|std?dev|stderr|sd|dev(iation)?|err(or)?)(?![a-z])")
_BESIDE_A_TIME = re.compile(
    rf"{_SPREAD.pattern}|(?<![a-z])(var(iance)?|(min|max)(imum)?|base(line)?|ref(erence)?|[pq](?!50)[0-9]+)(?![a-z])"
)
"""Finds the name of a spread, an extreme or a baseline."""
_RATE_OR_COUNT = re.compile(
    r"/\s*s|%|flop|speedup|bandwidth|throughput|(?<![a-z])(per|[gt]i?b(ps)?|iter(ation)?s|rep(eat)?s|runs|warmup)(?![a-z])"
)
_NUMBER = re.compile(r"[0-9.][0-9., ]*(e[-+]?[0-9]+)?")


@dataclass(frozen=True)
class TimedShape:
    line: int
    op: str
    cells: Mapping[str, str]
    """The cells that are not empty, by their columns' names. Only the op knows which of them are sizes."""
    ms: float | None
    doubts: Mapping[str, str]
    """Reasons to refuse the row, by column. Each one holds unless its column is one of the op's sizes."""


@dataclass(frozen=True)
class Timings:
    path: str
    column: str
    """The title of the column that the times come from."""
    rows: tuple[TimedShape, ...]
    name: str
    """What reports call these times."""

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(row.op for row in self.rows))


def split_source(source: str, folder: str = "") -> tuple[str, str, str]:
    """Splits `[OP=]FILE[:COLUMN]`. FILE is looked for in `folder` first, and a name that exists is never split."""
    named = re.fullmatch(r"([\w+]+)=(.+)", source)
    for op, rest in [("", source), *([named.groups()] if named else [])]:
        for end in (len(rest), *(colon.start() for colon in re.finditer(":", rest))):
            for path in (os.path.join(place, os.path.expanduser(rest[:end])) for place in (folder, "")):
                if os.path.exists(path):
                    return op.lower(), path, rest[end + 1 :]
    return (named[1].lower(), named[2], "") if named else ("", source, "")


def read_timings(source: str) -> Timings:
    op, path, wanted = split_source(source)
    table = read_table(path, (TOKENS, SEQLENS))
    with inside(path):
        names = [column_name(title) for title in table.titles]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise LayersimError(f"there are two columns named {shown(twice[0])}; keep one")
        if not op and OP not in names:
            raise LayersimError(f"it does not say which op was timed; add a column op, or give --timings OP={path}")
        at = _time_column(table, wanted, path)
        rivals = {} if wanted else _rivals(table, at, path)
        numbers = (split_unit(cells[at])[0] for cells in table.rows.values())
        mark, rows = decimal_mark(numbers, "." if table.separator == "," else ""), []
        for line, cells in table.rows.items():
            own = {name: cell for name, cell in zip(names, cells, strict=True) if name and cell and name != names[at]}
            # A row without a size is a remark. If it was meant for a shape, that is reported as missing.
            sized = any(re.match("[0-9]", own.get(name, "")) for name in (TOKENS, SEQLENS))
            if not sized or cells[0].lower().rstrip(":") in _SUMMARIES:
                continue
            with inside(f"line {line}"):
                if not (name := own.pop(OP, op).lower().replace(" ", "")):
                    raise LayersimError("its op is empty")
                if op in ("", name):
                    doubts = {key: reason for key, reason in rivals.items() if key in own} | _split_time(
                        table, line, at
                    )
                    rows.append(TimedShape(line, name, own, _time_ms(cells[at], table.titles[at], mark), doubts))
        if not rows:
            raise LayersimError(f"there is no row{f' for {op}' if op else ' with a size'} under the header")
    label = os.path.basename(path) + f":{table.titles[at]}" * bool(wanted)
    return Timings(path, table.titles[at], tuple(rows), label)


def blank_timings(shapes: Sequence[Mapping[str, str | Size]]) -> str:
    """The file that an author fills in."""
    names = dict.fromkeys(name for shape in shapes for name in shape)
    first = [name for name in (OP, PASS, TOKENS, SEQLENS, PREFIXES) if name in names]
    writer = csv.DictWriter(text := io.StringIO(), [*dict.fromkeys([*first, *names]), TIME], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: size_text(size) for name, size in shape.items()} for shape in shapes)
    return text.getvalue()


def size_text(size: str | Size) -> str:
    """Lengths are written as `4x8192+100`, where the count always comes first."""
    if not isinstance(size, tuple):
        return str(size)
    runs = ((len(list(run)), length) for length, run in groupby(size))
    return "+".join(f"{count}x{length}" if count > 1 else str(length) for count, length in runs)


def parse_size(name: str, cell: str) -> Size:
    with inside(name):
        return tuple(_lengths(cell)) if name in (SEQLENS, PREFIXES) else _count(cell)


def _lengths(cell: str) -> Iterable[int]:
    total = 0
    for term in cell.lower().split("+"):
        count, _, length = re.sub("[*\N{MULTIPLICATION SIGN}]", "x", term).rpartition("x")
        if (total := total + (repeats := _count(count or "1"))) > MAX_SEQUENCES:
            raise LayersimError(f"{shown(cell)} is more than {MAX_SEQUENCES:,} sequences")
        yield from [_count(length)] * repeats


def _count(cell: str) -> int:
    """A size is whole, so `8.192` can only be 8192, as `8192.000000` is. `128.000` could be either, and is refused."""
    text = {"true": "1", "false": "0"}.get(cell.lower(), cell.strip())
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", text):
        raise LayersimError(f"{text} is ambiguous; write {text[:-4]}000 or {text[:-4]}")
    if not re.fullmatch(r"[1-9][0-9]{0,2}([.,][0-9]{3})+", text):
        text = re.sub(r"[.,]0+$", "", text)
    if re.fullmatch(r"[1-9][0-9]{0,2}([., '][0-9]{3})+", text):
        text = re.sub("[^0-9]", "", text)
    return whole_number(text)


def _time_column(table: Table, wanted: str, path: str) -> int:
    """One column that is simply named the time wins over others that hold times, such as a baseline's."""
    titles = dict(enumerate(table.titles))
    if wanted:
        exact = [at for at, title in titles.items() if column_name(title) == column_name(wanted)]
        found = exact or [at for at, title in titles.items() if column_name(title.split("(")[0]) == column_name(wanted)]
        if not found:
            raise LayersimError(
                f"it has no column {shown(wanted)}; it has {listing(filter(None, table.titles), 'and')}"
            )
    else:
        in_cells = {at for cells in table.rows.values() for at, cell in enumerate(cells) if _has_unit(cell)}
        timed = [at for at, title in titles.items() if unit_of_title(title) or at in in_cells]
        own = [at for at, title in titles.items() if not _BESIDE_A_TIME.search(title.lower())]
        found = [at for at in own if _PLAIN_TIME.fullmatch(titles[at].lower())] or [at for at in own if at in timed]
        if timed and not found:
            raise LayersimError(
                f"of the columns {listing(filter(None, table.titles), 'and')}, a unit of time is only in "
                f"{listing((shown(titles[at]) for at in timed), 'and')}, and a baseline, a spread or an extreme is "
                f"not taken for the kernel's time; give the kernel's column a unit, or choose with --timings "
                f"'{path}:COLUMN'"
            )
    if not found:
        raise LayersimError(
            f"none of the columns {listing(filter(None, table.titles), 'and')} has a unit of time; name the column "
            "of the times as time_us or `mine (ms)`"
        )
    if len(found) > 1:
        raise LayersimError(
            f"the columns {listing((shown(titles[at]) for at in found), 'and')} all hold times; choose one, as in "
            f"--timings '{path}:{titles[found[0]]}'"
        )
    return found[0]


def _rivals(table: Table, chosen: int, path: str) -> dict[str, str]:
    """The columns of numbers that could be the time too, if the chosen one is not simply named the time."""
    if _PLAIN_TIME.fullmatch((own := table.titles[chosen]).lower()):
        return {}
    return {
        column_name(title): (
            f"the time could be in {shown(own)} or in {shown(title)}, which is not one of the op's sizes; choose "
            f"with --timings FILE:COLUMN, as in '{path}:{own}'"
        )
        for at, title in enumerate(table.titles)
        if at != chosen and _is_unexplained(title) and any(_is_number(cells[at]) for cells in table.rows.values())
    }


def _split_time(table: Table, line: int, at: int) -> dict[str, str]:
    """A comma in a time cuts it in two, and so pushes the cells after it one column to the right."""
    cells = table.rows[line]
    whole, rest = (*cells, "")[at : at + 2]
    if table.separator != "," or not whole.isdigit() or not re.fullmatch(r"[0-9]+(\.[0-9]+)?", split_unit(rest)[0]):
        return {}
    reason = (
        f"{whole},{rest} is ambiguous: it is either one time with a comma in it, or the time {whole} and then "
        f"{shown(table.titles[at + 1])}; write the time with a decimal point and no comma, as in {whole}.0"
    )
    if _looks_shifted(table, line, at):
        return {column_name(table.titles[at + 1]): reason}
    later = zip(table.titles[at + 1 :], cells[at + 1 :], strict=True)
    return {column_name(title): reason for title, cell in later if _is_unexplained(title) and _is_number(cell)}


def _looks_shifted(table: Table, line: int, at: int) -> bool:
    """Whether the row has a cell too many, or the number after its time is not one that its column would hold."""
    cells, rest = table.rows[line], split_unit(table.rows[line][at + 1])[0]
    last = max(place for place, cell in enumerate(cells) if cell)
    shorter = any(_is_number(other[at]) and not other[last] for other in table.rows.values())
    title = table.titles[at + 1].lower()
    is_spread = _SPREAD.search(title) and unit_of_title(title) in (None, unit_of_title(table.titles[at]))
    too_wide = is_spread and float(rest) >= max(100, int(cells[at]))
    return bool(line in table.overlong or (shorter and _is_number(cells[last])) or re.match("0[0-9]", rest) or too_wide)


def _is_unexplained(title: str) -> bool:
    """Whether the title leaves open what a number under it would be."""
    named = column_name(title) in WORKLOAD or unit_of_title(title)
    return not (named or _BESIDE_A_TIME.search(title.lower()) or _RATE_OR_COUNT.search(title.lower()))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(split_unit(cell)[0]))


def _has_unit(cell: str) -> bool:
    number, unit_ms = split_unit(cell)
    return unit_ms is not None and bool(re.fullmatch(r"[0-9][0-9., ]*", number))


def _time_ms(cell: str, title: str, mark: str) -> float | None:
    """A unit in the cell wins over the header's."""
    if cell.lower() in ("", "-", "nan", "n/a"):
        return None
    number, unit_ms = split_unit(cell)
    if not (unit_ms := unit_ms or unit_of_title(title)):
        raise LayersimError(
            f"{shown(cell)} in the column {shown(title)} has no clear unit of time; put ns, us, ms or s in the "
            "header, as in time_us, or after each number"
        )
    return duration_ms(number, unit_ms, mark)
