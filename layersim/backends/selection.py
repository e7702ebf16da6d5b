"""Which backend answers each of a step's ops. A backend that was asked for runs, or the choice fails."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from layersim.backends import Backend, backends_for, find_backend, find_in_family, written_for
from layersim.ops import OPS, Op, find_op
from layersim.ops.fusion import Chain
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, inside, listing, unknown
from layersim.spec.request.presets import Choices, Preset, StandIn

Choice = dict[tuple[str, str], str]
"""A backend's name for each block name and op."""
Obstacle = Callable[[Backend], str | None]
"""Says why a backend cannot be used at any shape: it is not installed, or has no measurements."""


class CannotRun(LayersimError):
    """The backend exists but cannot run here, and no other may take its place."""


@dataclass(frozen=True)
class Selection:
    choice: Choice
    warnings: tuple[str, ...]


def not_installed(backend: Backend) -> str | None:
    return backend.why_not_installed()


def shapes_by_site(calls: Iterable[Call]) -> dict[tuple[str, str], set[Shape]]:
    sites: dict[tuple[str, str], set[Shape]] = {}
    for call in calls:
        sites.setdefault((call.block, call.op), set()).add(call.shape)
    return sites


def why_not(backend: Backend, shapes: Iterable[Shape], card: Card, obstacle: Obstacle) -> str | None:
    return backend.why_not_card(card) or backend.why_not_shapes(shapes, card.is_cpu) or obstacle(backend)


def checked_names(backends: Mapping[str, str], in_file: bool = False) -> dict[str, str]:
    """The same choices in their proper spelling."""
    return {find_op(op).name: find_in_family(op, name, in_file)[0].name for op, name in backends.items()}


def _among(op: Op, key: str, names: Sequence[str], in_file: bool = False) -> list[Backend]:
    # The plan has only those variants of a fused op that a user's function is meant for.
    if isinstance(op, Chain) and not any(written_for(key, name) for name in names):
        return [find_backend(op.name, name, in_file) for name in names]
    # Plain PyTorch fuses nothing, so naming it for a fused op asks for the two ops apart.
    names = [name for name in names if not (op.fused and name == "torch")]
    return [backend for name in names for backend in find_in_family(key, name, in_file) if backend.op == op.name]


def named_backend(op: Op, overrides: Mapping[str, str]) -> Backend | None:
    found = (_among(op, key, [overrides[key]]) for key in sorted(overrides, key=op.name.__ne__) if op.answers_to(key))
    return next((backend for backends in found for backend in backends), None)


def _preset_keys(op: Op, shapes: Iterable[Shape]) -> list[str]:
    """The keys by which a preset can choose for these calls, the most specific first: `conv(bias)`, then `conv`."""
    options = sorted({option for shape in shapes for option in op.case(shape)})
    return [*(f"{op.name}({option})" for option in options), op.name, *[op.joins] * bool(op.joins), op.family]


@cache
def _op_of(key: str) -> Op:
    name, _, option = key.removesuffix(")").partition("(")
    op = find_op(name)
    if option and option not in op.options:
        raise (
            unknown(f"{op.name} option", option, op.options) if op.options else LayersimError(f"{name} has no options")
        )
    return op


def _check_names(preset: Preset) -> None:
    """A misspelt name is an error even where this model has no use for it."""
    sections: dict[str, Choices | Preset] = {f"for_models.{trait}.": own for trait, own in preset.for_models.items()}
    for place, section in (sections | {"": preset}).items():
        for key, names in section.backends.items():
            with inside(f"preset {preset.name}: {place}backends.{key}"):
                _among(_op_of(key), _op_of(key).name, names, in_file=True)
        for number, entry in enumerate(section.stand_ins):
            with inside(f"preset {preset.name}: {place}stand_ins[{number}]"):
                find_in_family(_op_of(entry.op).name, entry.backend, in_file=True)


def _wanted(op: Op, shapes: set[Shape], preset: Preset, overrides: Mapping[str, str]) -> list[Backend]:
    """The op's backends in order of preference. It is empty if the preset's lack this variant or its options."""
    if named := named_backend(op, overrides):
        return [named]
    if op.fused and (op.family in overrides or f"{op.family}_fp8" in overrides):
        return []
    for key in (
        (op.name, *filter(op.answers_to, preset.backends)) if isinstance(op, Chain) else _preset_keys(op, shapes)
    ):
        if key in preset.backends:
            found = _among(op, _op_of(key).name, preset.backends[key])
            return [backend for backend in found if not any(map(backend.why_not_options, shapes))]
    return [] if op.fused else [find_backend(op.name, "torch")]


def with_fallbacks(op: Op, name: str, shapes: set[Shape], preset: Preset) -> list[str]:
    """The named backend, then the preset's own for the shapes that it declines. A chain has its parts for those."""
    if isinstance(op, Chain) or (op.fused and name == "torch"):
        return [name]
    ordered = [find_backend(op.name, name), *_wanted(op, shapes, preset, {})]
    last = next((at for at, backend in enumerate(ordered) if backend.takes_every_shape), len(ordered))
    return list(dict.fromkeys(backend.name for backend in ordered[: last + 1]))


def stand_ins(
    calls: Iterable[Call], ep: bool, choice: Choice, preset: Preset, overrides: Mapping[str, str]
) -> dict[Call, StandIn]:
    """The calls whose backend is not the engine's kernel. A backend that the user named is never a stand-in."""
    return {
        call: entry
        for call in dict.fromkeys(calls)
        for entry in preset.stand_ins
        if _op_of(entry.op).family == (op := OPS[call.op]).family
        and entry.op in _preset_keys(op, [call.shape])
        and find_in_family(_op_of(entry.op).name, entry.backend)[0].name == choice[call.block, call.op]
        and entry.dtype in (None, op.dtype(call.shape))
        and entry.ep in (None, ep)
        and not named_backend(op, overrides)
    }


def unfused_sites(
    calls: Iterable[Call], card: Card, preset: Preset, overrides: Mapping[str, str]
) -> frozenset[tuple[str, str]]:
    """The blocks and fused ops that must run as two ops, because no chosen backend can fuse them."""
    _check_names(preset)
    return frozenset(
        (block, op)
        for (block, op), shapes in shapes_by_site(call for call in calls if OPS[call.op].fused).items()
        if op not in overrides
        and all(b.why_not_shapes(shapes) or b.why_not_card(card) for b in _wanted(OPS[op], shapes, preset, overrides))
    )


def used_names(overrides: Mapping[str, str], used: list[Op]) -> dict[str, str]:
    """Those of the named backends that serve one of these ops."""
    return {
        key: name
        for key, name in overrides.items()
        if any(_among(op, key, [name]) for op in used if op.answers_to(key))
    }


def require_used(overrides: Mapping[str, str], used: list[Op]) -> None:
    for key, name in overrides.items():
        if not (kin := [op for op in used if op.answers_to(key)]):
            if chain := next((op for op in used if any(part.answers_to(key) for part in op.parts)), None):
                raise LayersimError(f"every {key} call is part of {chain.name}; choose a backend for only one of them")
            families = listing(dict.fromkeys(op.family for op in used), "and")
            raise LayersimError(f"this model has no {key} op to choose a backend for; it has {families}")
        if not any(_among(op, key, [name]) for op in kin):
            raise for_other_variants(find_in_family(key, name), kin)


def for_other_variants(backends: tuple[Backend, ...], called: list[Op]) -> LayersimError:
    """The error for a backend name that serves only variants of the op that this step does not call."""
    name, family = backends[0].name, called[0].family
    has, needs = listing((backend.op for backend in backends), "and"), listing((op.name for op in called), "and")
    others = listing(dict.fromkeys(other for op in called for other in backends_for(op.name)))
    own = f", or write yours for that variant and give --backend {called[0].name}={name}" if ":" in name else ""
    return LayersimError(
        f"{family} backend {name} is for {has}, but with this model, --dtype, --mode and --preset the calls are "
        f"{needs}; --backend {family}= can be {others}{own}"
    )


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
    _check_names(preset)
    require_used(overrides, [OPS[op] for op in dict.fromkeys(op for _, op in sites)])
    choice: Choice = {}
    replaced: dict[str, dict[str, str]] = {}
    for (block, op), shapes in sites.items():
        if not (wanted := _wanted(OPS[op], shapes, preset, overrides)):
            wanted = [find_backend(op, "torch")]
            replaced.setdefault(f"preset {preset.name} has no backend for some of this step's ops", {})[op] = "torch"
        suited = [option for option in wanted if not option.why_not_shapes(shapes)] or wanted
        backend = next((option for option in suited if not (card.is_cpu and option.why_not_card(card))), suited[0])
        if reason := why_not(backend, shapes, card, obstacle):
            usable = [name for name, other in backends_for(op).items() if not why_not(other, shapes, card, obstacle)]
            if named_backend(OPS[op], overrides) or not substitute or not usable:
                way_out = f"; --backend {OPS[op].family}= can be {listing(usable)}" if usable else ""
                raise CannotRun(f"{OPS[op].family} backend {backend.name} cannot be used: {reason}{way_out}")
            replaced.setdefault(f"{backend.name} cannot be used: {reason}", {})[op] = usable[0]
            backend = find_backend(op, usable[0])
        choice[block, op] = backend.name
    warnings = (
        f"{reason}. In its place: {', '.join(f'{op}={name}' for op, name in ops.items())}"
        for reason, ops in replaced.items()
    )
    return Selection(choice, tuple(warnings))
