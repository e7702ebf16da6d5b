"""A scenario is a grid over models or single ops, workloads and backends. Each combination is a point."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import combinations, pairwise, product
from typing import Any

from layersim.spec.errors import LayersimError, inside, listing, unknown
from layersim.spec.merged_ops import MERGED, by_current_op
from layersim.spec.request.workload import parse_seqlens
from layersim.spec.scenarios.settings import Settings, group_of, text_of

MAX_POINTS = 5000

Filters = Mapping[str, Any]
"""For an axis or a setting, the value or the values to keep."""


@dataclass(frozen=True)
class Entry:
    label: str
    settings: Settings


@dataclass(frozen=True)
class SweepPoint:
    labels: dict[str, str]
    """The point's label on each axis."""
    settings: Settings
    file: str = ""
    places: dict[str, str] = field(default_factory=dict)
    """For each setting, the entry that gives it: `set`, or one such as `grid.tp[1]`."""

    def blame(self, key: str) -> AbstractContextManager[None]:
        """Prefixes an error with the file and the entries that give `key`, which is a setting or a group."""
        places = dict.fromkeys(place for name, place in self.places.items() if key in (name, name.partition(".")[0]))
        named = [place if place.startswith((f"grid.{key}[", f"grid.{key}.")) else f"{place}.{key}" for place in places]
        return inside(f"{self.file}: {listing(named, 'and')}" if named else self.file) if self.file else nullcontext()

    @property
    def backend(self) -> str:
        """For a model, the backends that the point names, or else its preset."""
        named = [self.settings["backend"]] if "op" in self.settings else group_of(self.settings, "backends").values()
        return "+".join(named) or self.settings.get("preset", "")


@dataclass(frozen=True)
class Scenario:
    name: str
    kind: str
    """`op` or `model`."""
    common: Settings
    axes: dict[str, tuple[Entry, ...]]
    """Reports compare the entries of the last axis with each other."""
    x: str | None = None
    """The axis that plots run along."""
    description: str = ""
    notes: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    file: str = ""

    def __post_init__(self) -> None:
        check_size(map(len, self.axes.values()))
        keys = {axis: {key for entry in entries for key in entry.settings} for axis, entries in self.axes.items()}
        for one, other in combinations(keys, 2):
            if shared := keys[one] & keys[other]:
                raise LayersimError(f"the axes {one} and {other} both set {min(shared)}; set it in one of them")
        for axis, entries in self.axes.items():
            labels = sorted(entry.label for entry in entries)
            if twice := [label for label, following in pairwise(labels) if label == following]:
                raise LayersimError(f"the axis {axis} has {twice[0]!r} twice; remove one, or give it another label")
        if self.x is not None and self.x not in self.axes:
            raise unknown("x axis", self.x, self.axes)

    def points(self, only: Filters | None = None) -> list[SweepPoint]:
        points = []
        for entries in product(*map(enumerate, self.axes.values())):
            merged, places, labels = dict(self.common), dict.fromkeys(self.common, "set"), {}
            for axis, (at, entry) in zip(self.axes, entries, strict=True):
                merged |= entry.settings
                places |= dict.fromkeys(entry.settings, f"grid.{axis}[{at}]")
                labels[axis] = entry.label
            settings = {key: value for key, value in merged.items() if value is not None}
            points.append(SweepPoint(labels, _with_current_ops(settings) if self.file else settings, self.file, places))
        for key, wanted in (only or {}).items():
            points = _filtered(points, key.strip().lower(), wanted if isinstance(wanted, list | tuple) else [wanted])
        return points


def _with_current_ops(settings: Settings) -> Settings:
    """A saved file may name an op that is now an option of another."""
    if merged := MERGED.get(settings.get("op", "")):
        option = {f"dims.{name}": size for name, size in merged.dims(group_of(settings, "dims")).items()}
        return settings | {"op": merged.op} | option
    if not MERGED.keys() & (backends := group_of(settings, "backends")):
        return settings
    others = {key: value for key, value in settings.items() if not key.startswith("backends.")}
    return others | {f"backends.{op}": name for op, name in by_current_op(backends).items()}


def check_size(axis_lengths: Iterable[int]) -> None:
    if (count := math.prod(axis_lengths)) > MAX_POINTS:
        raise LayersimError(f"the grid has {count:,} points and the limit is {MAX_POINTS:,}; split it into several")


def _filtered(points: list[SweepPoint], key: str, wanted: Iterable[Any]) -> list[SweepPoint]:
    names = [_filter_keys(point) for point in points]
    if not any(key in own for own in names):
        raise unknown("--only key", key, dict.fromkeys(name for own in names for name in own if "." not in name))
    texts = dict.fromkeys(text for own in names for text in own.get(key, ()))
    meanings = {text: _normalised(text) for text in texts}
    chosen: set[str] = set()
    values = [text_of(value) for value in wanted]
    for at, value in enumerate(values):
        meaning = _normalised(value)
        if not (matches := {text for text in texts if meanings[text] == meaning}):
            _check_thousands(key, values[max(0, at - 2) : at + 3], meanings.values())
            present = list(dict.fromkeys(own[key][0] for own in names if key in own))
            raise LayersimError(f"--only {key}={value} selects no point; {key} can be {listing(present[:40])}")
        chosen |= matches
    if not chosen:
        raise LayersimError(f"--only {key} has no value; write {key}=VALUE")
    return [point for point, own in zip(points, names, strict=True) if chosen.intersection(own.get(key, ()))]


def _check_thousands(key: str, values: list[str], present: Collection[object]) -> None:
    """The command line reads `8,192` as two values."""
    for start, end in combinations(range(len(values) + 1), 2):
        _, *groups = parts = values[start:end]
        if groups and all(len(group) == 3 for group in groups) and _normalised(joined := "".join(parts)) in present:
            raise LayersimError(f"--only {key}={','.join(parts)} is ambiguous, as commas divide a list; write {joined}")


def _filter_keys(point: SweepPoint) -> dict[str, list[str]]:
    """The keys and values by which a filter can select the point. `hidden` is short for `dims.hidden`."""
    names: dict[str, list[str]] = {}
    for key, value in (*point.labels.items(), *point.settings.items(), ("backend", point.backend)):
        for name in {key, key.rpartition(".")[2]}:
            names.setdefault(name, []).append(text_of(value))
    return names


def _normalised(text: str) -> object:
    """Normalises a value, so that the filter `8k` selects both 8192 and 1x8192."""
    with suppress(LayersimError):
        return parse_seqlens(text)
    return text.strip().lower().replace("-", "_")
