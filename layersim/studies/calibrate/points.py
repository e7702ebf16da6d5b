"""Which points `calibrate` measures, in what order, and how long they should take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from layersim.backends import backends_for, find_backend
from layersim.backends.roofline import launches_nothing
from layersim.backends.selection import CannotRun, Obstacle, checked_names, select, why_not
from layersim.estimate.records import MeasuredStep, Series
from layersim.measure.modes import MEASURING
from layersim.measure.step.job import Job, Pace, StepSettings
from layersim.ops import OPS
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import inside
from layersim.spec.models.fp8_sizes import fits_dtype
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import Request, check_dtype_name, make_request
from layersim.spec.request.parallelism import Rank
from layersim.spec.request.presets import load_preset
from layersim.spec.request.values import GATES, ROUTINGS, Values
from layersim.spec.scenarios.calibration_grid import Grid, GridWorkload
from layersim.step.setup import plan_for, preset_for
from layersim.step.store_points import series_of

Key = tuple[Series, Shape]

SETTLE_S = 0.24
REST_S = 0.15
LOADED_SEQUENCES = 128
"""A decode step with fewer sequences does too little arithmetic to reach the power limit."""
OTHER_VALUES = tuple(Values(gates, ROUTINGS[index % len(ROUTINGS)]) for index, gates in enumerate(GATES))[1:]

# Rough costs on an H200 host, for the expected time only.
POINT_S = 0.4
CALL_S = 0.001
STEPS_OVER_ROOFLINE = 12
COMPILE_CORE_S = 2.0
SLOW_COMPILE_CORE_S = 90.0
IMPORT_S = 30.0


@dataclass(frozen=True)
class PlannedPoint:
    job: Job
    new: frozenset[Key]
    """The samples that it adds to the store."""
    gpu_bytes: int
    seconds: float


def stored_keys(points: Iterable[MeasuredStep]) -> set[Key]:
    return {(sample.series, sample.shape) for point in points for sample in point.samples}


def plan_points(
    grid: Grid,
    ranks: Sequence[Rank],
    card: Card,
    known: set[Key],
    room_bytes: int,
    obstacle: Obstacle,
) -> tuple[list[PlannedPoint], list[str]]:
    """The points that add to `known`, most useful first, and warnings about what cannot be measured."""
    known, points, warnings = set(known), [], dict[str, None]()
    with inside("the grid's most_tokens"):
        for op, limits in grid.most_tokens.items():
            for name in limits:
                find_backend(op, name, in_file=True)
    for number, workload in enumerate(grid.workloads):
        with inside(f"the grid's workloads[{number}].backends"):
            overrides = checked_names(workload.backends, in_file=True)
        for rank in ranks:
            if not (request := _request(workload, rank)):
                continue
            asked = workload.preset or (grid.preset if workload.seqlens else None)
            preset = load_preset(asked).for_model(request.config.traits) if asked else preset_for(request, card)
            plan = plan_for(request, card, preset, overrides)
            mode, usable = plan.mode, plan.mode.obstacle(obstacle)
            if mode.parameter_bytes(plan) > room_bytes / 3 or mode.ample_bytes(plan) > room_bytes:
                plan = plan.changed(layers=mode.fewest_layers(plan))
            if mode.ample_bytes(plan) > room_bytes:
                warnings[f"{rank.subject} does not fit with {sum(plan.seqlens)} tokens"] = None
                continue
            try:
                chosen = select(plan.calls, card, preset, overrides, usable, substitute=True)
            except CannotRun as error:
                warnings[f"some {request.dtype} points are left out: {error}"] = None
                continue
            warnings.update(dict.fromkeys(chosen.warnings))
            job = Job(plan, Values(), card, chosen.choice)
            backends = {call: find_backend(call.op, job.choice[call.block, call.op]) for call in set(plan.calls)}
            new = {_key(call, of.name, job.values) for call, of in backends.items() if not launches_nothing(call, of)}
            new -= known
            known |= new
            extras = []
            for values in (job.values, *(OTHER_VALUES if workload.values else ())):
                wanted = _alternatives(job, values, workload, grid, usable)
                missing = [(at, key) for at, key in wanted if key not in known]
                alternatives: dict[int, tuple[str, ...]] = {}
                for at, (series, _) in missing:
                    alternatives[at] = (*alternatives.get(at, ()), series.backend)
                extras += [StepSettings(values, alternatives)] if alternatives else []
                new.update((replace(series, phase=p), shape) for _, (series, shape) in missing for p in mode.phases)
                known |= new
            # The head's few rows differ with every number of sequences, and are not worth a point.
            if any(mode.graphed or shape.tokens > len(plan.seqlens) for _, shape in new):
                points.append(_paced(replace(job, extra_steps=tuple(extras)), workload, frozenset(new)))
    return points, list(warnings)


def _request(workload: GridWorkload, rank: Rank) -> Request | None:
    """Returns None if the workload is not for this rank. The rank's config is already split, so it runs at TP 1."""
    robot, layout = isinstance(rank.config, VlaConfig), rank.parallelism
    listed = rank.config.name in (workload.models or [rank.config.name]) and layout.tp in (workload.tp or [layout.tp])
    suited = layout.ep == workload.ep and robot == (workload.seqlens is None)
    if workload.draft and not getattr(rank.config, "mtp", False):
        return None
    if not (listed and suited and fits_dtype(rank, check_dtype_name(workload.dtype))):
        return None
    if workload.seqlens is None:  # every denoising step makes the same calls
        own = {"dtype", "views", "batch", "mode", "freeze", "accumulate", "optimizer_state"}
        return make_request(rank.config, steps=1, **workload.model_dump(include=own))
    options = {
        "dtype",
        "seqlens",
        "batch",
        "chunk",
        "mode",
        "prefix",
        "kv_dtype",
        "draft",
        "accumulate",
        "optimizer_state",
    }
    if workload.cp or workload.expert_ranks:
        given = workload.model_dump(include={*options, "cp", "expert_ranks", "all2all"})
        return make_request(rank.config, dp=workload.expert_ranks, **given) if layout.tp == 1 else None
    return replace(make_request(rank.config, **workload.model_dump(include=options)), rank=rank)


def _key(call: Call, backend: str, values: Values) -> Key:
    return series_of(call.op, backend, values, dtype=OPS[call.op].dtype(call.shape), phase=call.phase), call.shape


def _alternatives(
    job: Job, values: Values, workload: GridWorkload, grid: Grid, obstacle: Obstacle
) -> Iterator[tuple[int, Key]]:
    seen = set()
    for position, call in job.plan.swappable_calls.items():
        op = OPS[call.op]
        wanted = {
            "all": True,
            "mixers": op.mixer,
            "fp8": op.dtype(call.shape) != "bf16",
            "none": False,
        }
        if not wanted[workload.others]:
            candidates = [find_backend(call.op, job.choice[call.block, call.op])]
        else:
            # Calibration checks no results, so it leaves out what may be timed only after a check.
            candidates = [b for b in backends_for(call.op).values() if not b.check_first and not b.imitates]
        for backend in candidates:
            most_tokens = grid.most_tokens.get(call.op, {}).get(backend.name, call.shape.tokens)
            too_long = backend.is_slow_to_profile(call.shape) or call.shape.tokens > most_tokens
            # Each layer draws its own gates, so a backend that is sensitive to them is timed in every layer.
            repeated = (call.op, backend.name, call.shape) in seen and not (backend.sensitive and op.sequential)
            if too_long or repeated or (values != job.values and not backend.sensitive):
                continue
            if not why_not(backend, [call.shape], job.card, obstacle):
                seen.add((call.op, backend.name, call.shape))
                yield position, _key(call, backend.name, values)


def _paced(job: Job, workload: GridWorkload, new: frozenset[Key]) -> PlannedPoint:
    plan = job.plan
    busy = job.can_throttle and (not plan.mode.keeps_clock or len(plan.seqlens) >= LOADED_SEQUENCES)
    # The first-call costs are paid only if the worker has compiled the step at its real sizes.
    warmed = plan.mode.rank_for_compiling(plan.rank) == plan.rank
    pace = Pace(SETTLE_S * busy, profile_s=0.03, warmed=warmed, rest_s=REST_S * (busy and workload.rested))
    job = replace(job, pace=pace).under_load() if workload.long_run else replace(job, pace=pace)
    steps_s = STEPS_OVER_ROOFLINE * MEASURING[plan.mode.name].calibration_cost * job.roofline_ms / 1e3
    seconds = POINT_S + job.pace.profile_s + CALL_S * len(plan.calls) + pace.settle_s + pace.rest_s + steps_s
    return PlannedPoint(job, new, plan.mode.ample_bytes(plan), seconds)


def fit_budget(
    points: Sequence[PlannedPoint], budget_s: float | None, workers: int, gpus: int = 1
) -> tuple[int, float, float]:
    """How many of the first points fit the budget, with their seconds of compiling (from cold) and of timing.

    `workers` is the number on each of the `gpus`.
    """
    compiled: set[object] = set()
    compile_s, timing_s = IMPORT_S if points else 0.0, 0.0
    for count, point in enumerate(points):
        units = {(find_backend(series.op, series.backend), shape.dims) for series, shape in point.new} - compiled
        more_s = sum(SLOW_COMPILE_CORE_S if b.slow_compile else COMPILE_CORE_S * bool(b.kernels) for b, _ in units)
        more_s, point_s = more_s / (workers * gpus), point.seconds / gpus
        if count and budget_s is not None and compile_s + more_s + timing_s + point_s > budget_s:
            return count, compile_s, timing_s
        compiled |= units
        compile_s, timing_s = compile_s + more_s, timing_s + point_s
    return len(points), compile_s, timing_s
