"""The points that a sweep has measured: one file each, named by all that its time depends on."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from layersim.spec.io.counts import shown
from layersim.spec.io.folders import write_whole
from layersim.spec.results.answer import plain
from layersim.spec.results.sweep import SCHEMA, Figures
from layersim.spec.scenarios.files import SWITCH_PREFIXES

METHOD = 2
"""Raised when a change to how points are timed makes the saved ones incomparable."""
_FIGURES = TypeAdapter(Figures)


class SavedPoints:
    def __init__(self, folder: Path | None, environment: Mapping[str, str]) -> None:
        self._folder = folder
        # A switch that was set in the shell changes a time as one in the scenario does.
        self._switches = sorted(
            (name, value)
            for name, value in environment.items()
            if name.partition("_")[0] in SWITCH_PREFIXES and value.isdecimal()
        )
        self.warnings: dict[str, None] = {}

    def load(self, identity: str | None) -> Figures | None:
        if not (path := self._path(identity)) or not path.exists():
            return None
        problem = "could not be read"
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            data = path.read_bytes()
            if (schema := json.loads(data)["schema"]) != SCHEMA:
                problem = f"has schema {shown(schema)} and this version reads {SCHEMA}"
            elif 0 < ((figures := _FIGURES.validate_json(data)).ms or 0) < float("inf"):
                return figures
        self.warnings[f"{path} {problem}, so its point was measured again"] = None
        return None

    def save(self, identity: str | None, figures: Figures) -> None:
        if path := self._path(identity):
            try:
                write_whole(path, json.dumps({"schema": SCHEMA, **plain(figures)}).encode())
            except OSError as error:
                self.warnings[f"points were not saved: cannot write to {path.parent}: {error.strerror}"] = None

    def forget(self, identity: str | None) -> None:
        if path := self._path(identity):
            with suppress(OSError):
                path.unlink()

    def _path(self, identity: str | None) -> Path | None:
        if not self._folder or not identity:
            return None
        digest = hashlib.sha256(repr((SCHEMA, METHOD, identity, self._switches)).encode()).hexdigest()
        return self._folder / "points" / f"{digest[:24]}.json"
