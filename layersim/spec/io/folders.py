"""Where layersim keeps things between runs, and how it writes them."""

import os
import tempfile
import uuid
from pathlib import Path

from layersim.spec.errors import LayersimError


def cache_folder() -> Path:
    if chosen := os.environ.get("LAYERSIM_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "layersim"


def write_whole(path: Path, data: bytes) -> None:
    """Writes atomically: readers see the old file or the new one, even if the write is interrupted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def make_writable(folder: Path) -> None:
    """Makes `folder` and checks that files can be written there, or raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def check_writable(folder: Path) -> None:
    try:
        make_writable(folder)
    except OSError as error:
        raise LayersimError(f"cannot write to {folder}: {error.strerror}") from None
