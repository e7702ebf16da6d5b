"""What a sweep needs of a point once it is settled, be it an op's or a model's."""

from collections.abc import Hashable, Iterable, Mapping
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


def code_of(backends: Iterable[Backend], training: bool = False) -> str | None:
    """None with a user's own kernel, whose code can change without a trace."""
    used = list(backends)
    if any(map(plugins.is_plugin, used)):
        return None
    return repr(
        (sorted({(b.op, b.name, fingerprint(b.runner(training)), b.revision) for b in used}), versions_of(used))
    )
