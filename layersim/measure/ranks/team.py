"""The processes of one torchrun job, which exchange values through torchrun's key-value store."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.torchrun import Launch

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")

POLL_S = 0.02
CLOSE_S = 10.0
PIECE_BYTES = 2**22
"""The store refuses values above 8 MiB."""
_FAILURE, _LEFT, _CLOSED = "failure", "left", "closed"


class Team:
    """The ranks of a job. A team without a store is a single process outside torchrun.

    Every rank must make the same calls in the same order. Waits have no limit: a `Watchdog` ends a stuck job.
    """

    def __init__(self, launch: Launch | None = None, store: "Store | None" = None, name: str = "commands") -> None:
        self.launch, self.store, self._name, self._names_made = launch or Launch(), store, name, 0
        self.rank, self.size, self.leads = self.launch.rank, self.launch.size, self.launch.rank == 0

    def new_name(self) -> str:
        """Returns a key prefix that is the same on every rank, and new in this job."""
        self._names_made += 1
        return f"{self._name}/{self._names_made}"

    def gather(self, value: T, progress: Callable[[str], None] = lambda status: None) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if (store := self.store) is None:
            return [value]
        name, data = self.new_name(), pickle.dumps(value)
        starts = range(0, len(data), PIECE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{name}/{self.rank}/{number}", data[start : start + PIECE_BYTES])  # type: ignore[arg-type]
        store.set(f"{name}/{self.rank}", str(len(starts)))
        late, said = list(range(self.size)), time.monotonic()
        while late := [rank for rank in late if not store.check([f"{name}/{rank}"])]:
            time.sleep(POLL_S)
            if time.monotonic() - said > 0.5:
                said = time.monotonic()
                for rank in late:
                    if store.check([f"{_LEFT}/{rank}"]) and not store.check([f"{name}/{rank}"]):
                        raise LayersimError(f"rank {rank} stopped before the work was done")
                progress(f"waiting for rank{'s' * (len(late) > 1)} {listing(late, 'and')}")

        def read(key: str) -> Any:
            return pickle.loads(b"".join(store.get(f"{key}/{number}") for number in range(int(store.get(key)))))

        return [value if rank == self.rank else read(f"{name}/{rank}") for rank in range(self.size)]

    def from_leader(self, make: Callable[[], T], progress: Callable[[str], None]) -> T:
        """Calls `make` on rank 0 only, and returns its result on every rank."""
        return self.gather([make()] if self.leads else [], progress)[0][0]

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's slice of the items. Neighbours stay together, because they tend to need the same kernels."""
        return items[-(-self.rank * len(items) // self.size) : -(-(self.rank + 1) * len(items) // self.size)]

    def workers_per_rank(self, workers: int) -> int:
        return max(1, workers // self.launch.local_size)

    def leave(self) -> None:
        """Waits for all to finish, since torchrun stops the other ranks as soon as one exits with an error."""
        self._reach(_LEFT, math.inf)

    def close(self) -> None:
        """A rank's last use of the store. Rank 0 may be its host, and so goes last."""
        with suppress(RuntimeError):  # the job is over, so a store that has gone costs nothing
            self._reach(_CLOSED, CLOSE_S if self.leads else 0)

    def _reach(self, stage: str, wait_s: float) -> None:
        """Records that this rank has reached the stage, and waits up to `wait_s` for the others."""
        assert self.store is not None
        self.store.set(f"{stage}/{self.rank}", "1")
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline and not self.store.check([f"{stage}/{rank}" for rank in range(self.size)]):
            time.sleep(POLL_S)

    def fail(self, message: str) -> None:
        """Ends the job. Only the first failure is kept, since it causes the others."""
        assert self.store is not None
        self.store.compare_set(_FAILURE, "", message)

    def failure(self) -> str | None:
        assert self.store is not None
        return self.store.get(_FAILURE).decode() if self.store.check([_FAILURE]) else None

    def with_rank(self, error: object) -> str:
        return f"rank {self.rank}: {error}" if self.size > 1 else str(error)


_ALONE = Team()
TEAM = ContextVar("team", default=_ALONE)
current = TEAM.get
"""Returns the team that this process belongs to."""
