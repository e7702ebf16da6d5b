"""`sweep` and `bench`. They run a study and then write its tables and plots."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from layersim.measure.ranks import team
from layersim.report.sweep_files import check_folder, check_plot_format, write_files
from layersim.spec.errors import LayersimError
from layersim.spec.io.folders import check_writable
from layersim.spec.io.timings import BLANK_TIMINGS
from layersim.spec.request.kernels import Kernel
from layersim.spec.request.options import ModelSource
from layersim.spec.results.sweep import Sweep
from layersim.spec.scenarios.files import load_scenario
from layersim.spec.scenarios.own_kernels import with_kernels
from layersim.spec.scenarios.settings import STEP_OPTIONS

if TYPE_CHECKING:
    from layersim.studies.sweep import RunOptions

DEFAULT_PARENT = Path("sweeps")


def sweep(
    scenario: str | os.PathLike[str],
    *,
    backends: Mapping[str, Kernel | Iterable[Kernel]] | None = None,
    plot: str = "png",
    **options: "Unpack[RunOptions]",
) -> Sweep:
    """Runs a shipped scenario or a YAML file, and writes CSV, JSON and plots. The options are the command's.

    Each measured point is saved in `out` as it ends, and a later call with the same `out` measures only the rest.
    `backends` adds the caller's own kernels for an op to those of the scenario.
    """
    loaded, plot = with_kernels(load_scenario(scenario), backends), check_plot_format(plot)
    # Imported late, so that a bad file is refused before torch loads.
    from layersim.studies.sweep import run_scenario

    result = run_scenario(loaded, DEFAULT_PARENT, partial(check_folder, plot=plot), **options)
    return write_files(result, plot) if team.current().leads else result


def bench(
    op: str,
    *,
    backends: Kernel | Iterable[Kernel] = (),
    dims: Mapping[str, int | str] | None = None,
    model: ModelSource | None = None,
    tp: int | None = None,
    ep: bool = False,
    dtype: str | None = None,
    seqlens: str | int | Sequence[int] | None = None,
    batch: int | None = None,
    split: int | None = None,
    prefix: str | int | None = None,
    passes: str | None = None,
    graphs: bool = False,
    gates: str | None = None,
    seed: int | None = None,
    plot: str = "png",
    **options: Any,
) -> Sweep:
    """Times `backends`, by default all of the op's, at `dims` or at each shape that `model` calls the op with.

    `seqlens` include the `prefix`, as those of `simulate` do. For the ops of a decode step, they are the sequences'
    contexts. Nothing is saved unless `out` is given.

    The other options are `sweep`'s. With `dry_run` and a `model` they may include `STEP_OPTIONS`, and the result's
    `shapes_csv` is the file to fill in for `timings`. It is written to `out`, which is a .csv file or a folder.
    """
    plot = check_plot_format(plot)
    from layersim.studies.sweep import run_scenario
    from layersim.studies.sweep.bench import bench_scenario
    from layersim.studies.sweep.shapes import list_shapes

    settings: dict[str, Any] = {"dims": dims, "seqlens": seqlens, "batch": batch, "split": split, "prefix": prefix}
    settings |= {"pass": passes, "graphs": graphs, "gates": gates, "seed": seed}
    layout: dict[str, Any] = {"tp": tp, "ep": ep, "dtype": dtype}
    step = {name: value for name in STEP_OPTIONS if (value := options.pop(name, None)) not in (None, False)}

    def points() -> Sweep:
        scenario = bench_scenario(op, backends, model, layout, settings)
        return run_scenario(scenario, None, partial(check_folder, plot=plot), **options)

    if model is None or dims or not options.get("dry_run"):
        if step:
            raise LayersimError(
                f"--{next(iter(step)).replace('_', '-')} sizes the step whose shapes a dry run lists; "
                "give it with --model and --dry-run, and without --dim"
            )
        return write_files(points(), plot)
    work = {name: settings[name] for name in ("seqlens", "batch", "split", "prefix", "seed")}
    place = {name: options.get(name) for name in ("gpu", "device")}
    mode = {"mode": "train"} if "backward" in str(passes).lower() else {}
    try:
        shapes = list_shapes(op, model, _given(layout | place | mode | step), _given(work))
    except LayersimError as error:
        if step:
            raise
        # `bench` can time an op in ways that no whole step calls it.
        return replace(points(), warnings=(f"there are no shapes to list for --timings: {error}",))
    # An op that the model calls only as a variant has shapes to list, and no points to time.
    is_variant = all(row.settings["op"] != shapes.name for row in shapes.rows)
    result = shapes if step or is_variant else points()
    return _with_shapes(result, shapes.shapes_csv or "", options.get("out"))


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _with_shapes(result: Sweep, text: str, out: str | os.PathLike[str] | None) -> Sweep:
    """A file that already has times in it is never replaced."""
    if not out or not team.current().leads:
        return replace(result, shapes_csv=text)
    if (path := Path(out).expanduser()).suffix.lower() != ".csv":
        check_writable(path)
        path /= "shapes.csv"
    BLANK_TIMINGS.write(path, text.encode())
    return replace(result, shapes_csv=text, files=(str(path),))
