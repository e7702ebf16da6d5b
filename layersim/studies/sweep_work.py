"""What a sweep needs of a point once it is settled, be it an op's or a model's."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Protocol

from layersim.backends import Backend, plugins
from layersim.backends.base import Library
from layersim.backends.fingerprint import fingerprint
from layersim.measure.pool import Pool, Task
from layersim.measure.worker import Progress
from layersim.spec.cards import Card
from layersim.spec.sweep import Figures

TOOLS = tuple(Library(name, (name,)) for name in ("torch", "triton", "tilelang", "nvidia-cutlass-dsl", "layersim"))
"""Kernels are built and timed with these, so their versions count as the libraries' own do."""

Stage = Mapping[Hashable, Task]
"""Points that give a task the same key share it."""


class Work(Protocol):
    @property
    def card(self) -> Card | None:
        """The device to measure on, or None for an estimate."""

    @property
    def backends(self) -> Sequence[Backend]:
        """Those that measuring it may run."""

    def identity(self) -> str | None:
        """All that the result depends on. None if it is not to be saved: that cannot be told, or it costs nothing."""

    def stages(self) -> tuple[Stage, ...]:
        """What runs in parallel before any point is timed. Each stage ends before the next starts."""

    def accept(self, outcome: object) -> None:
        """Takes the result or the error of one of its tasks, and raises if that rules the point out."""

    def run(self, pool: Pool, progress: Progress) -> Figures: ...


def versions_of(backends: Iterable[Backend]) -> dict[str, str]:
    libraries = (*TOOLS, *(backend.library for backend in backends))
    return dict(sorted({library.installed for library in libraries if library.installed}))


def code_of(backends: Iterable[Backend]) -> str | None:
    """None with a user's own kernel whose files cannot be found."""
    used = list(backends)
    codes = {(b.op, b.name, _digest(b)) for b in used}
    return repr((sorted(codes), versions_of(used))) if all(code for _, _, code in codes) else None


def _digest(backend: Backend) -> str | None:
    own = backend.run
    return plugins.folder_stamp(own) if isinstance(own, plugins.Target) else fingerprint(backend)
