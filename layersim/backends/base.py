"""A backend adapts one library to one op. Everything here can be read without importing the library."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from typing import Any, TypeVar

from layersim.backends.imports import missing_import
from layersim.backends.limits import Limit
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.errors import listing

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Backend:
    op: str
    name: str
    library: "Library"
    run: Callable[..., Any]
    kernels: tuple[str, ...] = ()
    """On a GPU, every call must launch a kernel whose name contains one of these."""
    limits: tuple[Limit, ...] = ()
    options: tuple[str, ...] = ()
    """The op's options that it supports. It declines a call that sets any other."""
    generations: tuple[int, ...] = ()
    """The major compute capabilities that it supports; empty if it has no such limit."""
    sensitive: bool = False
    """Whether its work depends on the gates or the routing, and not only on shapes."""
    slow_compile: bool = False
    """Whether it takes a minute or more to compile for each set of head counts."""
    tunes_alone: bool = False
    """Whether it picks tiles by timing kernels of a few microseconds, which other processes would upset."""
    check_first: bool = False
    """Whether it must match the reference on the local device before it is timed, as a plug-in must."""
    most_profiled_tokens: int | None = None
    """A reference that loops in Python launches too many kernels to be profiled with more tokens than this."""
    revision: int = 0
    """Raise it when an edit changes the kernels that it launches, so that `calibrate` measures it again."""
    path: Callable[[Shape], tuple[str, tuple[float, ...]]] | None = None
    """Names the kernels that the library picks for a shape, and gives the quantities that their time depends on."""
    caveat: str | Callable[[Shape], str] = ""
    """A warning that is shown with its times, or a function that gives the warning for a shape."""
    note: Callable[[Shape], str] | None = None
    """Called after a run, to say which of the library's own settings applied."""
    stored_note: Callable[[Shape, Card, str], str] | None = None
    """Takes the place of `note` in an estimate, given the measured version. It must not import the library."""
    gpu_limits: tuple[Limit, ...] = ()
    """Limits that apply only on a GPU, because on a CPU it runs the reference."""
    trains: bool | Callable[..., Any] = False
    """Whether autograd can go through `run`, or the function that takes its place in a training step."""
    infers: bool = True
    """False if it serves only training, because it saves what its backward pass needs."""
    imitates: bool = False
    """Whether it reproduces another framework's extra casts and copies, and so is timed only when it is chosen."""
    early_gradients: bool = False
    """Whether it computes its gradients during the forward pass."""

    def runner(self, training: bool) -> Callable[..., Any]:
        return self.trains if training and callable(self.trains) else self.run

    def caveat_at(self, shape: Shape) -> str:
        return self.caveat(shape) if callable(self.caveat) else self.caveat

    @property
    def takes_every_shape(self) -> bool:
        return not (self.limits or self.gpu_limits) and set(OPS[self.op].options) <= set(self.options)

    def why_not_options(self, shape: Shape) -> str | None:
        lacking = [name for name in OPS[self.op].options_set(shape) if name not in self.options]
        return f"it does not support {self.op}'s option {lacking[0]}" if lacking else None

    def why_not_shapes(self, shapes: Iterable[Shape], on_cpu: bool = False) -> str | None:
        limits = self.why_not_options, *self.limits, *(() if on_cpu else self.gpu_limits)
        return next((reason for shape in shapes for limit in limits if (reason := limit(shape))), None)

    def is_slow_to_profile(self, shape: Shape) -> bool:
        return self.most_profiled_tokens is not None and shape.tokens > self.most_profiled_tokens

    def why_not_installed(self) -> str | None:
        """Says that the library is absent, or that the installed version lacks something that the adapter imports."""
        library = self.library
        if library.installed and not library.runs_on_cpu and (name := missing_import(self.run, library.name)):
            return f"it imports {name}, which is missing with {' '.join(library.installed)} (see docs/install.md)"
        return library.why_missing()

    def why_not_card(self, card: Card) -> str | None:
        if card.is_cpu:
            return None if self.library.runs_on_cpu and not self.generations else "it needs an NVIDIA GPU"
        if self.generations and card.generation not in self.generations:
            return f"it needs compute capability {listing(f'{major}.x' for major in self.generations)}"
        return None


@dataclass(eq=False)
class Library:
    name: str
    distributions: tuple[str, ...]
    """The packages that can provide it, the preferred one first."""
    extra: str = ""
    runs_on_cpu: bool = False
    backends: list[Backend] = field(default_factory=list, repr=False)

    @cached_property
    def installed(self) -> tuple[str, str] | None:
        """The distribution in use and its version."""
        for distribution in self.distributions:
            try:
                return distribution, metadata.version(distribution)
            except metadata.PackageNotFoundError:
                continue
        return None

    @property
    def version(self) -> str:
        return self.installed[1] if self.installed else ""

    def why_missing(self) -> str | None:
        if self.installed or not self.distributions:
            return None
        command = f'pip install ".[{self.extra}]"; ' if self.extra else ""
        return f"{self.distributions[0]} is not installed ({command}see docs/install.md)"

    def backend(self, op: str, *kernels: str, name: str = "", **traits: Any) -> Callable[[F], F]:
        """Registers the decorated function, which takes the op's arguments. `traits` are fields of `Backend`."""

        def register(run: F) -> F:
            self.backends.append(Backend(op, name or self.name, self, run, kernels, **traits))
            return run

        return register
