"""Ends this rank when another has failed or fallen silent, whatever its main thread is waiting for."""

import threading
import time
from collections.abc import Callable
from typing import Self

from layersim.measure.ranks.team import Team
from layersim.measure.workers.worker import STARTUP_TIMEOUT_S

BEAT_S = 0.2
SILENT_S = 60.0
LOST = "lost contact with torchrun's store: its node has ended or cannot be reached"


class Watchdog:
    """Each rank writes a heartbeat to the store, and checks that of the next rank."""

    def __init__(self, team: Team, end: Callable[[str | None], None], silent_s: float = SILENT_S) -> None:
        """`end` gets the reason on one rank of each node, and None on the others."""
        assert team.store is not None
        self._team, self._store, self._end, self._silent_s = team, team.store, end, silent_s
        self._over, self._ending, self._stopped = threading.Event(), threading.Lock(), False
        self._looked = time.monotonic()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._watch_ranks, self._watch_store)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._over.set()
        self._threads[0].join(self._silent_s)

    def stopped(self, *signal: object) -> None:
        """A handler for SIGTERM, which torchrun sends to the ranks that are left."""
        self._stopped = True

    def fail(self, message: str) -> None:
        """Ends the job, with an earlier failure's message if there is one."""
        with self._ending:
            try:
                self._team.fail(message)
                message = self._team.failure() or message
                first_here = self._store.add(f"told/{self._team.launch.node}", 1) == 1
            except RuntimeError:
                first_here = True
            self._end(message if first_here else None)

    def _watch_ranks(self) -> None:
        team, beats, heard = self._team, 0, time.monotonic()
        following = (team.rank + 1) % team.size
        while not self._over.wait(BEAT_S):
            try:
                self._store.add(f"beats/{team.rank}", 1)
                failure, count = team.failure(), self._store.add(f"beats/{following}", 0)
            except RuntimeError:
                failure, count = LOST, beats
            self._looked = time.monotonic()
            if count > beats:
                beats, heard = count, self._looked
            if self._looked - heard > (limit_s := self._silent_s if beats else STARTUP_TIMEOUT_S):
                failure = failure or f"rank {following} has been silent for {limit_s:g} s: it has died or is frozen"
            if self._stopped:
                failure = failure or f"torchrun stopped rank {team.rank}: another rank has died, or the job was ended"
            if failure:
                self._over.set()
                self.fail(failure)

    def _watch_store(self) -> None:
        """A store whose node has vanished never answers, which blocks the other thread too."""
        while not self._over.wait(BEAT_S):
            if time.monotonic() - self._looked > self._silent_s:
                self._end(LOST)
                return
