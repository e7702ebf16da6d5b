"""A kernel's speedup beside the model's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from layersim.backends import find_in_family
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS, find_op
from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import load_model
from layersim.spec.models.mixers import LINEAR_MIXERS, check_mixer_name
from layersim.spec.request.options import ModelSource, check_dtype_name, make_request, parse_host_us, require_effect
from layersim.spec.request.presets import load_preset
from layersim.spec.request.values import Values
from layersim.spec.results.comparison import Comparison
from layersim.step import what_if as what_ifs
from layersim.step.evaluate import prepare
from layersim.step.target import where
from layersim.studies.compare.statistics import DEFAULT_ROUNDS, Candidate, contest
from layersim.studies.show import show

LISTABLE = ("tp", "dtype", "mixer", "ssd_chunk", "preset", "gates", "routing", "host_us")
MOST_VARIANTS = 64

Axis = tuple[str, bool, list[Any]]
"""An option or an op, whether it is an op, and its values."""


def compare(
    model: ModelSource,
    *,
    backends: Mapping[str, Any] | None = None,
    what_if: Mapping[str, Any] | None = None,
    rounds: int = DEFAULT_ROUNDS,
    progress: Progress = quiet,
    **options: Any,
) -> Comparison:
    """Takes `simulate`'s options. A list for a backend, a gain or one of `LISTABLE` gives a variant for each value.

    Without any list, the `backends` are compared with the preset's own. The first variant is the baseline.
    """
    if type(rounds) is not int or not 2 <= rounds <= 100:
        raise LayersimError(f"--rounds must be from 2 to 100, not {rounds!r}")
    options = {name: value for name, value in options.items() if value is not None}
    config = load_model(model, "dtype" in options)
    axes: list[Axis] = [(name, False, _listed(name, options.pop(name))) for name in LISTABLE if name in options]
    for op, names in (backends or {}).items():
        found = [find_in_family(op, str(name))[0].name for name in _listed(op, names)]
        axes.append((find_op(op).name, True, found))
    _check_names(axes)
    common = make_request(config, dtype="bf16", **options)
    mixers = next((values for name, _, values in axes if name == "mixer"), [])
    sizes = {mixer: show(config, dtype="bf16", mixer=mixer).parameters for mixer in mixers}
    gains = _gains(config, what_if or {})
    varied = [axis for axis in axes if len(axis[2]) > 1]
    if math.prod(len(values) for _, _, values in axes) + len(gains) > MOST_VARIANTS:
        raise LayersimError(f"that is more than {MOST_VARIANTS} variants; compare fewer at a time")
    against_preset = not varied and not gains
    if against_preset and not backends:
        raise LayersimError(
            "nothing to compare; give a list, as --backend gdn=fla,flashinfer or --tp 2,4, or --what-if gdn=2.5x"
        )
    if common.trace:
        raise LayersimError("a trace is of one variant; use run --trace")
    local = where(common, progress)

    parameters: dict[str, int] = {}

    def candidate(name: str, chosen: list[tuple[Axis, Any]]) -> Candidate:
        own = {axis[0]: value for axis, value in chosen if not axis[1]}
        swapped = {axis[0]: value for axis, value in chosen if axis[1]}
        if len(mixers) > 1:
            parameters[name] = sizes[own["mixer"]]
            # A backend or chunk size that belongs to one mixer is dropped for the others.
            others = set(LINEAR_MIXERS) - {check_mixer_name(own["mixer"])}
            swapped = {op: backend for op, backend in swapped.items() if op not in others}
            own = {option: value for option, value in own.items() if option != "ssd_chunk" or "ssd" not in others}
        try:
            request = make_request(config, backends=swapped, **own, **options)
            return Candidate(name, prepare(request, local, progress))
        except LayersimError as error:
            return Candidate(name, error=str(error))

    candidates = []
    for values in product(*(values for _, _, values in axes)):
        chosen = list(zip(axes, values, strict=True))
        named = [f"{axis[0]}={value}" for axis, value in chosen if axis in varied or (against_preset and axis[1])]
        candidates.append(candidate(" ".join(named) or "baseline", chosen))
    if not any(candidate.error for candidate in candidates):
        require_effect(options, [candidate.setup.request for candidate in candidates if candidate.setup])
    ops = [OPS[name].family for name, is_op, _ in (axes if against_preset else varied) if is_op]
    if against_preset:
        usual = candidate("baseline", [(axis, axis[2][0]) for axis in axes if not axis[1]])
        if usual.setup:
            usual.name = " ".join(
                dict.fromkeys(
                    f"{of}={name}" for (_, op), name in usual.setup.choice.items() if (of := OPS[op].family) in ops
                )
            )
        candidates.insert(0, usual)
    for setup in (candidate.setup for candidate in candidates if candidate.setup):
        for gain in gains.values():
            what_ifs.check(gain, setup.plan, setup.card)
    ops += [op for gain in gains.values() for op in gain]
    result = contest(candidates, tuple(dict.fromkeys(ops)), rounds, progress, gains)
    return replace(result, variants=tuple(replace(v, parameters=parameters.get(v.name)) for v in result.variants))


def _listed(what: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise LayersimError(f"the list for {what} is empty")
    return values


def _check_names(axes: list[Axis]) -> None:
    """A misspelt name is an error. A variant that is well named but cannot run is a row."""
    for name, is_op, values in axes:
        for value in () if is_op else values:
            if name == "preset" and str(value).strip().lower() != "fastest":
                load_preset(value)
            elif name == "mixer":
                check_mixer_name(value)
            elif name == "host_us":
                parse_host_us(value)
            elif name == "dtype":
                check_dtype_name(value)
            elif name in ("gates", "routing"):
                Values(**{name: str(value).strip().lower()})  # type: ignore[arg-type]


def _gains(config: Any, what_if: Mapping[str, Any]) -> dict[str, what_ifs.Gains]:
    found = {}
    for values in product(*(_listed(op, gains) for op, gains in what_if.items())) if what_if else ():
        gain = make_request(config, dtype="bf16", what_if=dict(zip(what_if, values, strict=True))).what_if
        found["what if " + " ".join(f"{op}={what_ifs.describe(factor)}" for op, factor in gain.items())] = gain
    return found
