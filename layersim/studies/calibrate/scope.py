"""The ranks and the workloads of a grid that one `calibrate` covers."""

from collections.abc import Sequence
from contextlib import suppress

from layersim.backends.selection import checked_names, require_used
from layersim.ops import OPS
from layersim.planning.modes import plan_of
from layersim.spec.errors import LayersimError
from layersim.spec.models.catalog import Config
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.options import ModelSource, check_dtype_name, make_request
from layersim.spec.request.parallelism import Parallelism, Rank, shard
from layersim.spec.scenarios.calibration_grid import Grid, GridWorkload, load_grid_model
from layersim.step.fusions import named_fusions


def scope(
    grid: Grid, models: Sequence[ModelSource] = (), tps: Sequence[int] = (), dtypes: Sequence[str] = ()
) -> tuple[Grid, list[Rank]]:
    """The user's `models` and `tps` take the place of the grid's and of every workload's own."""
    wanted = [check_dtype_name(dtype) for dtype in dtypes]
    workloads = [each for each in grid.workloads if not wanted or check_dtype_name(each.dtype) in wanted]
    configs = [load_grid_model(source) for source in models or grid.models]
    listed = tuple(config.name for config in configs)
    further = {
        name: load_grid_model(name) for each in workloads for name in each.models if not models and name not in listed
    }
    for at, each in enumerate(workloads):
        if models:
            names = tuple(config.name for config in configs if _suits(each, config))
        else:
            names = tuple(further[name].name if name in further else name for name in each.models) or listed
        workloads[at] = each.model_copy(update={"models": names, "tp": () if tps else each.tp})
    workloads = [each for each in workloads if each.models]
    ranks = []
    for config in (*configs, *further.values()):
        for tp in tps or grid.tp:
            try:
                ranks.append(shard(config, Parallelism(tp)))
            except LayersimError:
                # A TP of the grid that a model cannot take is left out; one that was asked for is an error.
                if tps and (models or not isinstance(config, VlaConfig)):
                    raise
            if tp > 1 and any(each.ep for each in workloads):
                with suppress(LayersimError):
                    ranks.append(shard(config, Parallelism(tp, ep=True)))
    return grid.model_copy(update={"workloads": tuple(workloads)}), ranks


def _suits(workload: GridWorkload, config: Config) -> bool:
    """A workload that was written for other models may name ops or a layout that this one lacks."""
    if not (workload.backends or workload.cp or workload.expert_ranks):
        return True
    overrides = checked_names(workload.backends, in_file=True)
    options = workload.model_dump(include={"mode", "dtype", "seqlens", "cp", "expert_ranks", "all2all"})
    try:
        [plan] = named_fusions([plan_of(make_request(config, dp=workload.expert_ranks, **options))], overrides)
        require_used(overrides, [OPS[call.op] for call in plan.calls])
    except LayersimError:
        return False
    return True
