"""Ranks the layouts of a number of GPUs."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from layersim.backends.selection import checked_names
from layersim.measure.workers.worker import Progress, prefixed, quiet
from layersim.spec.cards import platform_of
from layersim.spec.errors import DoesNotFit, LayersimError, known_word, unknown
from layersim.spec.models.catalog import Config, load_model
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import (
    ModelSource,
    Options,
    Request,
    make_request,
    parse_option,
    positive,
    require_effect,
)
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.workload import describe_seqlens, parse_count
from layersim.spec.results.layouts import LayoutRanking, RankedLayout
from layersim.step.cards import DEFAULT_GPU, stored_for
from layersim.studies.plan.gains import require_used, with_own_gains
from layersim.studies.plan.layouts import Layout, layouts_of
from layersim.studies.plan.serving import Targets, best_load
from layersim.studies.plan.training import best_step, is_useful_cp

MAX_GPUS = 4096
_CHOSEN = (
    *Parallelism.__annotations__,
    *("batch", "accumulate", "checkpoint", "checkpoint_policy", "concurrency", "rate", "requests"),
)
_MEASURING = ("device", "trace", "timeout")

Search = Callable[..., RankedLayout]
GpuName = str | os.PathLike[str]


def plan(
    model: ModelSource,
    gpus: int,
    *,
    mode: str = "serve",
    ttft: float | None = None,
    tpot: float | None = None,
    global_batch: int | str | None = None,
    dtype: str | Sequence[str] | None = None,
    gpu: GpuName | Sequence[GpuName] | None = None,
    all2all: str | Sequence[str] | None = None,
    progress: Progress = quiet,
    **options: Any,
) -> LayoutRanking:
    """Estimates each layout of `gpus` GPUs, and ranks them by tokens a second for each GPU.

    `ttft` and `tpot` are in milliseconds, and `global_batch` counts sequences. Other options are those of `simulate`.
    """
    gpus, mode = parse_count(gpus, "--gpus", most=MAX_GPUS), known_word(mode, "--mode", ("serve", "train"))
    config = load_model(model, dtype is not None)
    if isinstance(config, VlaConfig):
        raise LayersimError(f"{config.name} is a robot model, which has no layouts to choose from; use `layersim run`")
    shared: dict[str, Any] = {"mode": mode, **_checked(options)}
    cards, dtypes = _values("gpu", gpu, DEFAULT_GPU), _values("dtype", dtype, config.dtype)
    # What no layout could mend is refused here, as bad input.
    requests = [make_request(config, dtype=name, **shared) for name in dtypes]
    first = requests[0]
    for card in cards:
        stored_for(card, mode)
    checked_names(first.backends)
    require_effect({}, requests)
    shared |= {"backends": dict(first.backends)} if first.backends else {}
    targets = {
        name: positive(ms, f"--{name.lower()}") for name, ms in (("TTFT", ttft), ("TPOT", tpot)) if ms is not None
    }
    search, workload, worth_trying = _search(first, gpus, targets, global_batch)
    exchanges = _values("all2all", all2all, None)
    candidates = [
        layout | {"dtype": name, "gpu": card} | shared
        for card in cards
        for name in dtypes
        for layout in layouts_of(config, gpus, mode, exchanges, partial(_allows, config, shared | {"dtype": name}))
        if worth_trying(layout)
    ]
    if all2all is not None and not any("all2all" in options for options in candidates):
        raise LayersimError("--all2all would do nothing, because no layout exchanges tokens between expert ranks")
    layouts = sorted(_tried(config, candidates, search, progress), key=lambda layout: layout.order)
    require_used(shared.get("what_if", {}), layouts)
    warnings = () if gpu else (f"no --gpu is given, so this is an estimate for the {DEFAULT_GPU.upper()}",)
    return LayoutRanking(
        model=config.name,
        gpus=gpus,
        mode="serve" if first.stream else "train",
        workload=workload,
        layouts=tuple(layouts),
        ttft_ms=targets.get("TTFT"),
        tpot_ms=targets.get("TPOT"),
        warnings=warnings,
        given_as=os.fspath(model) if isinstance(model, str | os.PathLike) else None,
    )


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as values that JSON can hold."""
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    for name in given:
        if name not in Options.__annotations__:
            raise unknown("option", name, [each for each in Options.__annotations__ if each not in _CHOSEN])
        if name in _CHOSEN:
            flag = f"--{name.replace('_', '-')}"
            raise LayersimError(f"plan chooses the layout and its load, so it takes no {flag}; use `layersim run`")
        if name in _MEASURING:
            raise LayersimError(f"plan only estimates, so it takes no --{name}; measure a layout with `layersim run`")
    parsed = {name: parse_option(name, value) for name, value in given.items()}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in parsed.items()}


def _values(name: str, given: Any, default: str | None) -> list[Any]:
    values = given if isinstance(given, list | tuple) else [default if given is None else given]
    if not values:
        raise LayersimError(f"--{name} has no values; give one, or leave it out")
    return list(dict.fromkeys(parse_option(name, value) for value in values))


def _allows(config: Config, options: dict[str, Any], layout: Layout) -> bool:
    """Whether the model and the workload can be split in this way, with the experts sliced or whole."""
    for ep in (False, True):
        alone: Layout = layout | {"ep": ep, "dp": 1}
        with suppress(LayersimError):
            return bool(make_request(config, **alone, **options))
    return False


def _search(
    request: Request, gpus: int, targets: Targets, global_batch: int | str | None
) -> tuple[Search, str, Callable[[Layout], bool]]:
    """The search for one layout's best settings, a description of the workload, and a filter for the layouts."""
    if stream := request.stream:
        if global_batch is not None:
            raise LayersimError("--global-batch is for training; add --mode train")
        if "TPOT" in targets and stream.output.most == 1:
            raise LayersimError("--tpot would do nothing, because no answer has a second token; raise --output")
        return partial(best_load, targets=targets), f"serving {stream.input} in and {stream.output} out", bool
    if targets:
        raise LayersimError(f"--{next(iter(targets)).lower()} is a target for serving; leave it out with --mode train")
    least = len(request.seqlens)
    sequences = gpus * least if global_batch is None else parse_count(global_batch, "--global-batch")
    if sequences % least:
        raise LayersimError(f"--global-batch {sequences} is not a multiple of the {least} sequences of --seqlens")
    workload = f"training on {describe_seqlens(request.seqlens)}, repeated to a global batch of {sequences:,}"
    return partial(best_step, global_batch=sequences), workload, partial(is_useful_cp, request.seqlens, sequences)


def _tried(config: Config, candidates: list[dict[str, Any]], search: Search, progress: Progress) -> list[RankedLayout]:
    """If the model allows some layouts and an option stops each of them, that is an error and not an answer."""
    layouts, refusals, answered = [], [], False
    for number, options in enumerate(candidates, 1):
        doing, valid = prefixed(f"layout {number} of {len(candidates)}", progress), False
        try:
            # The default concurrency would leave some of many replicas without a request.
            load: dict[str, Any] = {"concurrency": options["dp"]} if options["mode"] == "serve" else {}
            request, valid = make_request(config, **options | load), True
            if request.linked.gpus <= platform_of(options["gpu"]).node_gpus:
                options.pop("inter_node_bandwidth", None)
            layouts.append(search(config, with_own_gains(options, request), progress=doing))
            answered = True
        except LayersimError as error:
            layouts.append(RankedLayout(options, reason=str(error)))
            refusals += [error] if valid and not isinstance(error, DoesNotFit) else []
    if refusals and not answered:
        raise refusals[0]
    return layouts
