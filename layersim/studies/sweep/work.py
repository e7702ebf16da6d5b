"""The interface through which a sweep runs one point, of either an op or a model."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from layersim.backends import Backend, plugins
from layersim.backends.base import Library
from layersim.backends.fingerprint import fingerprint
from layersim.measure.workers.pool import Pool, Task
from layersim.measure.workers.worker import Progress
from layersim.spec.cards import Card
from layersim.spec.results.sweep import Figures

TOOLS = tuple(Library(name, (name,)) for name in ("torch", "triton", "tilelang", "nvidia-cutlass-dsl", "layersim"))
"""Kernels are built and timed with these, so their versions count as the libraries' own do."""

Stage = Mapping[Hashable, Task]
"""Points that give a task the same key share it."""


class Work:
    card: Card | None
    """The device to measure on, or None for an estimate."""
    backends: Sequence[Backend]
    """The backends that the measurement may run."""

    def identity(self) -> str | None:
        """A key of all that the result depends on. It is None for estimates, and for code that cannot be found."""

    def stages(self) -> tuple[Stage, ...]:
        """The tasks that run in parallel before any point is timed. Each stage ends before the next starts."""
        raise NotImplementedError

    def accept(self, outcome: object) -> None:
        """Takes the result or the error of one of its tasks, and raises if that rules the point out."""

    def run(self, pool: Pool, progress: Progress) -> Figures:
        raise NotImplementedError


def versions_of(backends: Iterable[Backend]) -> dict[str, str]:
    libraries = (*TOOLS, *(backend.library for backend in backends))
    return dict(sorted({library.installed for library in libraries if library.installed}))


def code_of(backends: Sequence[Backend]) -> str | None:
    """Identifies the backends' code and versions. Returns None if the files of a user's kernel cannot be found."""
    codes = {(b.op, b.name, _digest(b)) for b in backends}
    return repr((sorted(codes), versions_of(backends))) if all(code for _, _, code in codes) else None


def _digest(backend: Backend) -> str | None:
    if isinstance(backend.run, plugins.Target):
        return plugins.folder_stamp(backend.run)
    return "+".join(dict.fromkeys((fingerprint(backend), fingerprint(backend, training=True))))
