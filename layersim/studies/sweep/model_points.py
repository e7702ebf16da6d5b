"""A sweep's points of a whole model: each is one `simulate`."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from layersim.backends import backends_for, find_backend, find_in_family, fused_backends
from layersim.estimate import own_links
from layersim.measure.step.job import Job
from layersim.measure.workers.pool import Pool, Task
from layersim.measure.workers.worker import SHARED, Progress
from layersim.spec.errors import LayersimError
from layersim.spec.io.timings import read_timings
from layersim.spec.models.catalog import load_model
from layersim.spec.request.options import DEFAULT_TIMEOUT_S, Request, make_request
from layersim.spec.request.presets import load_preset
from layersim.spec.results.modes import Served
from layersim.spec.results.step import Result, RowSource
from layersim.spec.results.sweep import Figures
from layersim.spec.scenarios.scenario import SweepPoint
from layersim.spec.scenarios.settings import GROUPS, Settings, group_of, lengths_of
from layersim.step.estimated import NOTABLE_SHARE
from layersim.step.setup import Setup
from layersim.step.timings import check_ops
from layersim.step.warming import compile_task, warm_task
from layersim.studies.evaluate import evaluate, prepare, with_what_if
from layersim.studies.sweep.work import Stage, Work, code_of

FROM_RESULT = ("gpu", "wall_ms", "compute_ms", "comm_ms", "host_ms", "step_ms", "tokens_per_s", "gpus", "fits")
"""The figures that a `Result` has under the same name."""


def check_names(point: SweepPoint) -> None:
    """A misspelt name is an error, whereas a point that cannot run only gets a row with the reason."""
    settings = point.settings
    with point.blame("model"):
        load_model(settings["model"], "dtype" in settings)
    for op, name in group_of(settings, "backends").items():
        with point.blame(f"backends.{op}"):
            find_in_family(op, name, in_file=bool(point.file))
    if "timings" in settings:
        with point.blame("timings"):
            check_ops(read_timings(settings["timings"]))
    if settings.get("preset", "fastest").lower() != "fastest":
        with point.blame("preset"):
            load_preset(settings["preset"])


def request_of(settings: Settings) -> Request:
    options: dict[str, Any] = {key: value for key, value in settings.items() if "." not in key}
    options |= {group: members for group in GROUPS if (members := group_of(settings, group))}
    if "split" in options:
        if options.get("mode") == "serve":
            raise LayersimError("split cuts the tokens of one step; with mode serve, give input a range instead")
        options |= {"seqlens": lengths_of(settings), "batch": None}
        del options["split"]
    return make_request(options.pop("model"), **options)


class ModelWork(Work):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.card, self.backends = setup, None if setup.estimator else setup.card, setup.backends
        if setup.request.fastest:
            self.backends = [b for _, op in setup.choice for b in backends_for(op, with_plugins=True).values()]
            self.backends += fused_backends()
        self._on_gpu, self._family = not (setup.estimator or setup.card.is_cpu), setup.plan.rank.subject

    def identity(self) -> str | None:
        setup = self.setup
        if setup.estimator or not (code := code_of(self.backends)):
            return None
        request = replace(setup.request, timeout_s=DEFAULT_TIMEOUT_S, device=None)
        links = own_links.groups(setup.card.key) if request.rank.parallelism.gpus > 1 else None
        steps = [(part.plan.mode, part.plan.calls, part.engine, part.choice) for part in setup.parts]
        return repr((request, steps, setup.card, code, links))

    def stages(self) -> tuple[Stage, ...]:
        """They only fill the compile caches, so what fails in them is reported when the point is timed."""
        if not self._on_gpu:
            return ()
        slow: dict[Hashable, Task] = {}
        whole: dict[Hashable, Task] = {}
        for part in self.setup.parts:
            job = Job(part.plan, part.request.values, part.card, part.choice)
            for call in part.plan.calls:
                backend = find_backend(call.op, part.choice[call.block, call.op])
                if backend.slow_compile and (family := (call.op, backend.name, call.shape.dims)) not in slow:
                    slow[family] = compile_task(job, call.block, backend, family)
            whole[part.plan.calls, *part.choice.items()] = warm_task(job, self._family)
        return slow, whole

    def run(self, pool: Pool, progress: Progress) -> Figures:
        request = self.setup.request
        setup = prepare(request, self.card, progress) if request.fastest else self.setup
        # The worker that compiled the point times it, because another would have to trace every compiled op again.
        worker = pool.worker_of(self._family) if self._on_gpu and not request.fastest else SHARED
        result = evaluate(setup, progress, worker)
        return _figures(result, with_what_if(setup, result, request.what_if))


def _figures(baseline: Result, result: Result) -> Figures:
    """The source is taken from the baseline, because a what-if marks the rows that it changes as extrapolated."""
    ops_ms: dict[str, float] = {}
    for row in result.ops:
        ops_ms[row.op] = ops_ms.get(row.op, 0.0) + row.ms
    estimate: RowSource = "interpolated"
    for source in ("projected", "extrapolated"):
        if sum(row.ms for row in baseline.ops if row.source == source) > NOTABLE_SHARE * baseline.total_ms:
            estimate = source
    return Figures(
        **{name: getattr(result, name) for name in FROM_RESULT},
        **(_serving_figures(result.serving) if result.serving else {}),
        tokens_per_s_per_gpu=result.tokens_per_s_per_gpu,
        source="measured" if result.source == "measured" else estimate,
        ms=result.total_ms,
        baseline_ms=baseline.total_ms if result.what_if else None,
        baseline_step_ms=baseline.step_ms if result.what_if else None,
        assumes_slowdown=not result.what_if.upper_bound if result.what_if else None,
        peak_gib=result.memory_gib.peak,
        ops_ms=ops_ms,
        versions=result.versions,
        warnings=result.warnings,
    )


def _serving_figures(served: Served) -> dict[str, Any]:
    """Answers of one token have no TPOT."""
    always = "ttft_ms", "ttft_p99_ms", "output_tokens_per_s", "max_concurrency"
    later_tokens = ("tpot_ms", "tpot_p99_ms", "user_tokens_per_s") if served.tpot_ms else ()
    return {name: getattr(served, name) for name in (*always, *later_tokens)}
