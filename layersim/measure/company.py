"""Whether a measurement shares the GPU with another process, whose time slices would count as kernel time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from layersim.measure import device as gpu

TRUSTED_S = 2.0
"""A look at the driver's load figure must wait for this process's own work to fade, so a series takes only one."""


class Company:
    def __init__(self) -> None:
        self._alone_until = -math.inf

    @contextmanager
    def measuring(self) -> Iterator[bool]:
        """Yields whether another process is busy there."""
        shared = time.monotonic() > self._alone_until and gpu.other_processes_busy()
        yield shared
        if not shared:
            self._alone_until = time.monotonic() + TRUSTED_S


COMPANY = Company()
