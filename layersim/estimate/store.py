"""Measurements on disk: those shipped with layersim, and the user's own.

Files are only ever added, each under a name made from its content, so concurrent runs cannot clash and two stores
merge by copying one into the other.
"""

import gc
import gzip
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from layersim.backends.versions import plain_name
from layersim.estimate import store_format
from layersim.estimate.records import MeasuredStep
from layersim.estimate.summary import SUFFIX, Summary
from layersim.ops import OPS
from layersim.spec.cards import CARDS, Card
from layersim.spec.io.folders import cache_folder, write_whole

SHIPPED = Path(__file__).parent / "data" / "store"

File = tuple[Path, int, int]
"""A path with its size and modification time, so that rewriting the file invalidates the cache."""


@dataclass(frozen=True, eq=False)
class Contents:
    card: Card | None
    """It is None if nothing is stored for the card."""
    points: tuple[MeasuredStep, ...]
    warnings: tuple[str, ...]
    summary: Summary | None = None
    """It has the shipped samples of the mode that was asked for. The shipped `points` then have only their totals."""


def user_folder() -> Path:
    chosen = os.environ.get("LAYERSIM_STORE")
    return Path(chosen).expanduser() if chosen else cache_folder() / "store"


def save(card: Card, points: Iterable[MeasuredStep], folder: Path | None = None) -> Path:
    data = store_format.dumps(card, map(_with_plain_names, points)).encode()
    path = (folder or user_folder()) / f"{card.key}.{hashlib.sha256(data).hexdigest()[:16]}.json"
    write_whole(path, data)
    return path


def _with_plain_names(point: MeasuredStep) -> MeasuredStep:
    """A series records its version, so a run of `fla@0.6.2` is stored like any other run of `fla`."""
    samples = (replace(s, series=replace(s.series, backend=plain_name(s.series.backend))) for s in point.samples)
    return replace(point, samples=tuple(samples))


def read(gpu: str, folder: Path | None = None, shipped: bool = True, mode: str | None = None) -> Contents:
    """The same object is returned for as long as the files stay the same.

    With `mode`, the contents serve only that mode's estimates. Of the shipped data, they hold the summaries of that
    mode and of prefill, which shows how ops follow the clock.
    """
    # The shipped files are large, and their names can be trusted.
    names = [f"{gpu}.{each}{SUFFIX}" for each in (mode, "prefill")]
    files = _files(SHIPPED, SUFFIX if mode else "") if shipped else []
    ours = [file for file in files if (file[0].name in names if mode else file[0].name.startswith(f"{gpu}."))]
    theirs = [] if folder == SHIPPED and shipped else _files(folder or user_folder())
    # A measurement on another card must not make this card's estimates fit everything again.
    relevant = (file for file in theirs if isinstance(found := _parsed(file), str) or found[0].key == gpu)
    return _contents(gpu, (*ours, *relevant), next((file for file in ours if file[0].name == names[0]), None))


def card_keys() -> list[str]:
    theirs = (found[0].key for found in map(_parsed, _files(user_folder())) if not isinstance(found, str))
    return sorted({*(file[0].name.split(".")[0] for file in _files(SHIPPED)), *theirs})


def _files(folder: Path, suffix: str = "") -> list[File]:
    """The shipped files are compressed."""
    found, suffix = [], suffix or (".json.gz" if folder == SHIPPED else ".json")
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name.endswith(suffix) and not name.startswith(".")):
            try:
                status = path.stat()
                found.append((path, status.st_size, status.st_mtime_ns))
            except OSError:
                found.append((path, 0, 0))
    return sorted(found)


@lru_cache(maxsize=32)
def _contents(gpu: str, files: tuple[File, ...], summary: File | None) -> Contents:
    card, points, warnings = None, {}, []
    for file, found in zip(files, map(_parsed, files), strict=True):
        if isinstance(found, str):
            warnings.append(f"skipped the store file {file[0]}: {found}")
        elif found[0].key == gpu:
            card = found[0]
            # A file that was copied in twice counts once.
            points.update({(p.subject, p.measured_at, p.wall_ms, len(p.samples)): p for p in found[1]})
    return Contents(card, tuple(points.values()), tuple(warnings), _summary(summary) if summary else None)


@lru_cache(maxsize=32)
def _summary(file: File) -> Summary:
    return Summary(file[0].read_bytes())


@lru_cache(maxsize=1 << 14)
def _parsed(file: File) -> tuple[Card, list[MeasuredStep]] | str:
    # With torch imported, garbage collection during this many allocations would take longer than the parsing.
    collecting = gc.isenabled()
    gc.disable()
    try:
        if file[0].name.endswith(SUFFIX):
            return CARDS[_summary(file).card.key], _summary(file).steps
        data, shipped = file[0].read_bytes(), file[0].suffix == ".gz"
        text = (gzip.decompress(data) if shipped else data).decode("utf-8-sig")
        card, points = store_format.loads(text, shipped)
        if not shipped:
            _check_shapes(points)
        return CARDS.get(card.key, card), points
    except OSError as error:
        return error.strerror or "it cannot be read"
    except ValueError as error:
        return str(error)[:200]
    finally:
        if collecting:
            gc.enable()


def _check_shapes(points: list[MeasuredStep]) -> None:
    for name, shape in {(sample.series.op, sample.shape) for point in points for sample in point.samples}:
        if op := OPS.get(name):  # an op of a later version is ignored when estimating
            try:
                sound = min(op.bytes(shape), *op.place(shape)) > 0 and min([op.flops(shape), *op.drivers(shape)]) >= 0
            except (KeyError, ValueError, ArithmeticError):
                sound = False
            if not sound:
                raise ValueError(f"{name} cannot have the shape {shape}")
