"""Keeps our own workers from disturbing each other on the GPU, and notices other processes on it."""

import fcntl
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layersim.measure import device as gpu

TRUSTED_S = 2.0
"""How long a check for other processes stays valid. Each check must wait until our own load has faded."""


class GpuLock:
    """A readers-writer lock on a file, so it is freed even if its holder dies. Without a file it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._file = path.open("ab") if path else None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def shared(self) -> None:
        """Waits until no worker is being timed. Call it before GPU work that is not timed."""
        self._lock(fcntl.LOCK_SH)

    def exclusive(self) -> None:
        """Waits until no other worker uses the GPU, and keeps them from it."""
        self._lock(fcntl.LOCK_EX)

    def release(self) -> None:
        """Call it before work on the host alone, once the GPU has finished this worker's kernels."""
        self._lock(fcntl.LOCK_UN)

    def _lock(self, how: int) -> None:
        if self._file:
            fcntl.flock(self._file, how)


class OtherProcesses:
    """Looks for other processes on the GPU, whose time slices would count as our kernels' time."""

    _alone_until = -math.inf

    @contextmanager
    def measuring(self) -> Iterator[bool]:
        """Yields whether another process is busy there."""
        shared = time.monotonic() > self._alone_until and gpu.other_processes_busy()
        yield shared
        if not shared:
            self._alone_until = time.monotonic() + TRUSTED_S


OTHER_PROCESSES = OtherProcesses()
