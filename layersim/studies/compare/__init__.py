"""Compares variants of a step, and gives a kernel's speedup beside the whole model's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from layersim.backends import find_in_family
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS, find_op
from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import load_model
from layersim.spec.models.mixers import LINEAR_MIXERS, check_mixer_name
from layersim.spec.request.kernels import kernel_name
from layersim.spec.request.options import ModelSource, make_request, parse_option, require_effect
from layersim.spec.request.presets import load_preset
from layersim.spec.request.what_if import TIMINGS, Gains, describe_gain, named_ops, named_ops_and_blocks, parse_what_if
from layersim.spec.results.comparison import Comparison
from layersim.step.cards import require_comparable, stored_for
from layersim.step.named_calls import calls_in
from layersim.step.setup import Setup
from layersim.step.target import card_to_measure
from layersim.step.what_if import check_gains
from layersim.studies.compare.statistics import DEFAULT_ROUNDS, Candidate, run_comparison
from layersim.studies.evaluate import prepare
from layersim.studies.show import show

STREAM_AXES = ("input", "output", "requests", "concurrency", "rate")
LISTABLE = (
    *("tp", "dtype", "mixer", "ssd_chunk", "preset", "gates", "routing", "host_us", "kv_dtype", "prefix"),
    *("draft", "accepted", "gpu", "ep", "freeze", *STREAM_AXES),
    *("dp", "pp", "cp", "expert_ranks", "all2all", "checkpoint_policy"),
)
DEPENDENT = (("draft", 0, "accepted"), ("expert_ranks", 1, "all2all"))
"""An option, its value that turns it off, and another option that is dropped from the variants with that value."""
MOST_VARIANTS = 64


def compare(
    model: ModelSource,
    *,
    backends: Mapping[str, Any] | None = None,
    what_if: Mapping[str, Any] | None = None,
    timings: Any = None,
    rounds: int = DEFAULT_ROUNDS,
    progress: Progress = quiet,
    **options: Any,
) -> Comparison:
    """Takes `simulate`'s options. A list for a backend, a gain or one of `LISTABLE` gives a variant for each value.

    Without any list, the `backends` are compared with the preset's own. The first variant is the baseline. Each file
    of `timings` is a what-if variant of its own.
    """
    if type(rounds) is not int or not 2 <= rounds <= 100:
        raise LayersimError(f"--rounds must be from 2 to 100, not {rounds!r}")
    options = {name: value for name, value in options.items() if value is not None}
    config = load_model(model, "dtype" in options)
    # An axis is an option or an op, with the values or the backends to compare.
    axes = {name: _listed(name, options.pop(name)) for name in LISTABLE if name in options}
    for op, names in (backends or {}).items():
        axes[find_op(op).name] = [find_in_family(op, kernel_name(name))[0].name for name in _listed(op, names)]
    _check_names(axes)
    # The options that all variants share are checked once. Those of a stream are valid only together.
    together = {name: axes[name][0] for name in (*STREAM_AXES, "gpu", "dp") if name in axes}
    common = make_request(config, dtype="bf16", **options | {"fsdp": None}, **together)
    sizes = {mixer: show(config, dtype="bf16", mixer=mixer).parameters for mixer in axes.get("mixer", ())}
    gains = _gains(what_if or {}) | _timings(timings)
    varied = [name for name, values in axes.items() if len(values) > 1]
    if math.prod(map(len, axes.values())) + len(gains) > MOST_VARIANTS:
        raise LayersimError(f"that is more than {MOST_VARIANTS} variants; compare fewer at a time")
    against_preset = not varied and not gains
    if against_preset and not backends:
        raise LayersimError(
            "nothing to compare; give a list, as --backend gdn=fla,flashinfer or --tp 2,4, or --what-if gdn=2.5x"
        )
    if common.trace:
        raise LayersimError("a trace is of one variant; use run --trace")
    local = card_to_measure(common.gpu, common.device, progress)
    parameters: dict[str, int] = {}
    named = [*(axis for axis in axes if axis in OPS), *(op for gain in gains.values() for op in named_ops(gain))]

    def candidate(name: str, chosen: dict[str, Any]) -> Candidate:
        own = {axis: value for axis, value in chosen.items() if axis not in OPS}
        swapped = {axis: value for axis, value in chosen.items() if axis in OPS}
        if "mixer" in varied:
            parameters[name] = sizes[own["mixer"]]
            # A backend or chunk size that belongs to one mixer is dropped for the others.
            others = set(LINEAR_MIXERS) - {check_mixer_name(own["mixer"])}
            swapped = {op: backend for op, backend in swapped.items() if op not in others}
            own = {option: value for option, value in own.items() if option != "ssd_chunk" or "ssd" not in others}
        try:
            request = make_request(config, backends=swapped, **own, **options)
            return Candidate(name, prepare(request, local, progress, named))
        except LayersimError as error:
            return Candidate(name, error=str(error))

    candidates, in_names = [], [axis for axis in axes if axis in OPS] if against_preset else varied
    for chosen in _combinations(axes):
        name = " ".join(f"{axis}={_label(chosen[axis])}" for axis in in_names if axis in chosen)
        candidates.append(candidate(name or "baseline", chosen))
    if not any(candidate.error for candidate in candidates):
        asked = options | {"ep": any(axes.get("ep", ()))}
        require_effect(asked, [candidate.setup.request for candidate in candidates if candidate.setup])
    ops = [OPS[axis].family for axis in in_names if axis in OPS]
    if against_preset:
        usual = candidate("baseline", {axis: values[0] for axis, values in axes.items() if axis not in OPS})
        usual.named, usual.name = False, (usual.setup and _own_backends(usual.setup, ops)) or usual.name
        candidates.insert(0, usual)
    setups = [candidate.setup for candidate in candidates if candidate.setup]
    require_comparable((setup.estimator, setup.preset) for setup in setups)
    for gain in gains.values():
        # A file has the shapes of one step, and the what-ifs start from the first.
        for setup in setups[: 1 if TIMINGS in gain else None]:
            check_gains(gain, [part.plan for part in setup.parts], setup.card)
        ops += _ops_of(gain)
    result = run_comparison(candidates, tuple(dict.fromkeys(ops)), rounds, progress, gains)
    return replace(result, variants=tuple(replace(v, parameters=parameters.get(v.name)) for v in result.variants))


def _combinations(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """An option that a variant has no use for is left out of it, and its other values make no further variants."""
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        off = (
            option
            for axis, value, option in DEPENDENT
            if axes.get(axis, [])[1:] and parse_option(axis, chosen[axis]) == value
        )
        idle = {option for option in off if option in axes}
        if all(chosen[option] == axes[option][0] for option in idle):
            yield {axis: value for axis, value in chosen.items() if axis not in idle}


def _label(value: object) -> str:
    return ("off", "on")[value] if isinstance(value, bool) else str(value)


def _own_backends(setup: Setup, ops: list[str]) -> str:
    """Names the backends that run these ops, or the parts of a fused op."""
    named: dict[str, None] = {}
    for op, part in product(ops, setup.parts):
        for call in (part.plan.calls[at] for _, positions in calls_in(part.plan, op) for at in positions):
            own = call.op if setup.request.stream and OPS[call.op].decodes else OPS[call.op].family
            named[f"{own}={part.choice[call.block, call.op]}"] = None
    return " ".join(named)


def _ops_of(gains: Gains) -> list[str]:
    """The names of the rows that change. A block's name follows after a dot."""
    named = ((OPS[op].joins or OPS[op].family if op in OPS else op, block) for op, block in named_ops_and_blocks(gains))
    return [f"{op}.{block}" if block else op for op, block in named]


def _listed(what: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise LayersimError(f"the list for {what} is empty")
    return values


def _check_names(axes: Mapping[str, list[Any]]) -> None:
    """A misspelt name is an error, whereas a variant that cannot run only gets a row with the reason."""
    for name, values in axes.items():
        for value in values:
            if name == "preset" and str(value).strip().lower() != "fastest":
                load_preset(value)
            parsed = parse_option(name, value)
            if name == "gpu" and len(values) > 1:
                stored_for(parsed)


def _gains(what_if: Mapping[str, Any]) -> dict[str, Gains]:
    found: dict[str, Gains] = {}
    for values in product(*(_listed(op, gains) for op, gains in what_if.items())) if what_if else ():
        gain = parse_what_if(dict(zip(what_if, values, strict=True)))
        found["what if " + " ".join(f"{op}={describe_gain(factor)}" for op, factor in gain.items())] = gain
    return found


def _timings(sources: Any) -> dict[str, Gains]:
    found: dict[str, Gains] = {}
    for source in () if sources is None else _listed("timings", sources):
        gains = parse_what_if({}, text := parse_option("timings", source))
        name = f"timings {describe_gain(gains[TIMINGS])}"
        found[f"timings {text}" if name in found else name] = gains
    return found
