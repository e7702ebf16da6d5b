"""Sharing the GPU: our own workers take turns on it, and other processes on it are noticed."""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from layersim.measure import device as gpu

TRUSTED_S = 2.0
"""How long a check for other processes stays valid. Each check must wait until our own load has faded."""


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


class OtherProcesses:
    """Their time slices on the GPU would count as our kernels' time."""

    def __init__(self) -> None:
        self._alone_until = -math.inf

    @contextmanager
    def measuring(self) -> Iterator[bool]:
        """Yields whether another process is busy there."""
        shared = time.monotonic() > self._alone_until and gpu.other_processes_busy()
        yield shared
        if not shared:
            self._alone_until = time.monotonic() + TRUSTED_S


OTHER_PROCESSES = OtherProcesses()
