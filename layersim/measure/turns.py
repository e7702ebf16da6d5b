"""Lets many workers prepare and read their points at once, while only one at a time is timed."""

import fcntl
from pathlib import Path
from typing import Self


class Turns:
    """A lock on a file that the workers share, which ends with a worker that dies. Without a file it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._file = path.open("ab") if path else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def share(self) -> None:
        """Before GPU work that is not timed. Waits until nobody is being timed."""
        self._lock(fcntl.LOCK_SH)

    def take(self) -> None:
        """Waits until no other worker uses the GPU, and keeps them from it."""
        self._lock(fcntl.LOCK_EX)

    def leave(self) -> None:
        """Before work on the host alone. The GPU must have finished this worker's kernels."""
        self._lock(fcntl.LOCK_UN)

    def _lock(self, how: int) -> None:
        if self._file:
            fcntl.flock(self._file, how)
