"""Which backend answers each of a step's ops. A backend that was asked for runs, or the choice fails."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from layersim.backends import Backend, backends_for, find_backend
from layersim.ops import find_op
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.presets import Preset

Choice = dict[tuple[str, str], str]
"""A backend's name for each block name and op."""
Obstacle = Callable[[Backend], str | None]
"""Says why a backend is of no use whatever the shapes: it is not installed, or has no measurements."""


@dataclass(frozen=True)
class Selection:
    choice: Choice
    warnings: tuple[str, ...]


def not_installed(backend: Backend) -> str | None:
    return backend.library.why_missing()


def shapes_by_site(calls: Iterable[Call]) -> dict[tuple[str, str], set[Shape]]:
    sites: dict[tuple[str, str], set[Shape]] = {}
    for call in calls:
        sites.setdefault((call.block, call.op), set()).add(call.shape)
    return sites


def why_not(backend: Backend, shapes: Iterable[Shape], card: Card, obstacle: Obstacle) -> str | None:
    return backend.why_not_card(card) or backend.why_not_shapes(shapes) or obstacle(backend)


def checked_names(backends: Mapping[str, str]) -> dict[str, str]:
    """The same choices in their proper spelling."""
    found = [find_backend(op, name) for op, name in backends.items()]
    return {backend.op: backend.name for backend in found}


def select(
    calls: Iterable[Call],
    card: Card,
    preset: Preset,
    overrides: Mapping[str, str],
    obstacle: Obstacle = not_installed,
    substitute: bool = False,
) -> Selection:
    """With `substitute`, a backend of the preset that cannot run gives way to the next that can, with a warning."""
    sites = shapes_by_site(calls)
    preferred = {find_op(op).name: [find_backend(op, name) for name in names] for op, names in preset.backends.items()}
    used = list(dict.fromkeys(op for _, op in sites))
    if unused := [op for op in overrides if op not in used]:
        raise LayersimError(f"this model has no {unused[0]} op to choose a backend for; it has {listing(used, 'and')}")
    choice: Choice = {}
    replaced: dict[str, dict[str, str]] = {}
    for (block, op), shapes in sites.items():
        wanted = (
            [find_backend(op, overrides[op])] if op in overrides else preferred.get(op) or [find_backend(op, "torch")]
        )
        backend = next((option for option in wanted if not option.why_not_shapes(shapes)), wanted[0])
        if reason := why_not(backend, shapes, card, obstacle):
            usable = [name for name, other in backends_for(op).items() if not why_not(other, shapes, card, obstacle)]
            if op in overrides or not substitute or not usable:
                way_out = f"; --backend {op}= can be {listing(usable)}" if usable else ""
                raise LayersimError(f"{op} backend {backend.name} cannot be used: {reason}{way_out}")
            replaced.setdefault(f"{backend.name} cannot be used: {reason}", {})[op] = usable[0]
            backend = find_backend(op, usable[0])
        choice[block, op] = backend.name
    warnings = (
        f"{reason}. In its place: {', '.join(f'{op}={name}' for op, name in ops.items())}"
        for reason, ops in replaced.items()
    )
    return Selection(choice, tuple(warnings))
