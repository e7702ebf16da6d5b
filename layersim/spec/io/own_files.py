"""Output files at paths that the user chooses. layersim replaces or deletes only files that it wrote itself.

Stored times, saved points and compiled kernels are named by a digest, and a trace takes a free number, so they
never collide with a user's file.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from layersim.spec.errors import LayersimError
from layersim.spec.io.folders import make_writable, write_whole

_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class FileKind:
    name: str
    signature: bytes
    """A regular expression for how such a file starts, whichever version of layersim wrote it."""

    def check(self, path: str | os.PathLike[str]) -> Path:
        """Returns the file that `write` would write, or raises. Call it before the work whose result goes there."""
        try:
            # A symbolic link is followed, because replacing it would leave its target unchanged.
            target = Path(os.path.realpath(os.path.expanduser(path)))
            if not (problem := self._problem(os.fspath(path), target)):
                make_writable(target.parent)
                return target
        except OSError as error:
            problem = error.strerror
        except ValueError:
            problem = "it is not a path"
        raise LayersimError(f"cannot write {os.fspath(path)!r}: {problem}; choose another place")

    def write(self, path: str | os.PathLike[str], data: bytes) -> None:
        """Checks again, because the file may have appeared during the work."""
        try:
            write_whole(self.check(path), data)
        except OSError as error:
            raise LayersimError(f"cannot write {os.fspath(path)!r}: {error.strerror}; choose another place") from None

    def delete(self, path: Path) -> None:
        """Deletes `path` only if it is a file of this kind."""
        if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK | os.W_OK) and self._matches(path):
            path.unlink()

    def _problem(self, given: str, target: Path) -> str | None:
        if not given.strip():
            return "the name is empty"
        if given.endswith(os.sep) or target.is_dir():
            return "it names a folder"
        if not os.path.lexists(target):
            return None if target.parent.is_dir() else "its folder does not exist"
        if not target.is_file():
            return "it is not an ordinary file"
        # An empty file, as mktemp makes, holds nothing to lose.
        if target.stat().st_size and not self._matches(target):
            return f"it exists and is not a {self.name} that layersim wrote"
        return None if os.access(target, os.W_OK) else "it is read-only"

    def _matches(self, path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(self.signature, file.read(_HEAD_BYTES)))


PAGE = FileKind("page", rb'<!doctype html>\n<html lang="en"><head>(<meta [^>]*>)*<title>[^<]* \| layersim</title>')
TUNED_PRESET = FileKind(
    "preset",
    # This spans the whole file, so a comment or a [list] that the user added makes it theirs.
    rb"schema: 1\ndescription: ['\"]?The fastest backends for .*\n((  .*)?\n)*(separate_projections: true\n)?"
    rb"(engine: \w+\n)?backends:\n(  [\w+]+:( [\w.'-]+\n|\n(  - [\w.'-]+\n)+))+\Z",
)
SWEEP_JSON = FileKind("sweep's result", rb'\{\n "schema": \d+,\n "gpus": \[')
SWEEP_CSV = FileKind("sweep's table", rb'(?=.*"backend",).*"status",.*"ms",.*"reason"(,"(ms\.[^"]+|versions)")*\n')
SWEEP_PLOT = FileKind(
    "sweep's plot",
    # Version 0.1 did not sign its plots. Its PNGs have one of four widths at 110 dpi, and its SVGs name the unit.
    rb"(?s).*?(Software\0|<dc:title>)layersim sweep"
    rb"|\x89PNG.{12}\0\0(\x03\x39|\x03\xc8|\x05\xac|\x07\x90).{21}Software\0Matplotlib.*?pHYs\0\0\x10\xeb"
    rb"|<\?xml.*?<!-- ms per (call|step) -->",
)
LINK_TABLE = FileKind("link table of schema 1", rb"\W*schema\W+1\W+groups")
