"""A sweep's points of a whole model: each is one `simulate`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from layersim.backends import Backend, backends_for, find_backend, find_in_family
from layersim.estimate import own_links
from layersim.measure.step.job import Job
from layersim.measure.workers.pool import Pool, Task
from layersim.measure.workers.worker import Progress
from layersim.spec.cards import Card
from layersim.spec.models.catalog import load_model
from layersim.spec.request.options import DEFAULT_TIMEOUT_S, Request, make_request
from layersim.spec.request.presets import load_preset
from layersim.spec.results.step import Result, RowSource
from layersim.spec.results.sweep import Figures
from layersim.spec.scenarios.scenario import SweepPoint
from layersim.spec.scenarios.settings import GROUPS, Settings, group_of, lengths_of
from layersim.step.estimated import NOTABLE_SHARE
from layersim.step.evaluate import evaluate, prepare
from layersim.step.measured import measured
from layersim.step.setup import Setup
from layersim.step.warming import compile_task, warm_task
from layersim.studies.sweep.work import Stage, code_of


def check_names(point: SweepPoint) -> None:
    """A misspelt name is an error. A point that is well named but cannot run is a row."""
    settings = point.settings
    with point.blame("model"):
        load_model(settings["model"], "dtype" in settings)
    for op, name in group_of(settings, "backends").items():
        with point.blame(f"backends.{op}"):
            find_in_family(op, name, in_file=bool(point.file))
    if settings.get("preset", "fastest").lower() != "fastest":
        with point.blame("preset"):
            load_preset(settings["preset"])


def request_of(settings: Settings) -> Request:
    options: dict[str, Any] = {key: value for key, value in settings.items() if "." not in key}
    options |= {group: members for group in GROUPS if (members := group_of(settings, group))}
    if "split" in options:
        options |= {"seqlens": lengths_of(settings), "batch": None}
        del options["split"]
    return make_request(options.pop("model"), **options)


@dataclass(frozen=True)
class ModelWork:
    setup: Setup

    @property
    def card(self) -> Card | None:
        return None if self.setup.estimator else self.setup.card

    @property
    def _on_gpu(self) -> bool:
        return not (self.setup.estimator or self.setup.card.is_cpu)

    @property
    def family(self) -> Hashable:
        return self.setup.plan.rank.subject

    def identity(self) -> str | None:
        setup = self.setup
        if setup.estimator or not (code := code_of(self.backends)):
            return None
        request = replace(setup.request, timeout_s=DEFAULT_TIMEOUT_S, device=None)
        links = own_links.groups(setup.card.key) if request.rank.parallelism.gpus > 1 else None
        return repr((request, setup.plan.mode, setup.plan.calls, setup.engine, setup.card, setup.choice, code, links))

    @property
    def backends(self) -> list[Backend]:
        sites = self.setup.choice.items()
        if self.setup.request.fastest:
            return [backend for (_, op), _ in sites for backend in backends_for(op, with_plugins=True).values()]
        return [find_backend(op, name) for (_, op), name in sites]

    def stages(self) -> tuple[Stage, ...]:
        setup, plan = self.setup, self.setup.plan
        if not self._on_gpu:
            return ()
        job = Job(plan, setup.request.values, setup.card, setup.choice)
        slow: dict[Hashable, Task] = {}
        for call in plan.calls:
            backend = find_backend(call.op, setup.choice[call.block, call.op])
            if backend.slow_compile and (family := (call.op, backend.name, call.shape.dims)) not in slow:
                slow[family] = compile_task(job, call.block, backend, family)
        return slow, {(plan.calls, *setup.choice.items()): warm_task(job, self.family)}

    def accept(self, outcome: object) -> None:
        """Warming only fills the caches. What fails there is reported when the point is timed."""

    def run(self, pool: Pool, progress: Progress) -> Figures:
        request = self.setup.request
        if request.fastest:
            result = evaluate(prepare(request, self.card, progress), progress)
        elif self._on_gpu:
            # Another process would have to trace every compiled op again.
            result = measured(self.setup, progress, pool.worker_of(self.family))
        else:
            result = evaluate(self.setup, progress)
        return _figures(result, self.setup.with_what_if(result, request.what_if))


def _figures(baseline: Result, result: Result) -> Figures:
    """A what-if calls the rows that it changes extrapolated, so the source is told from the baseline."""
    ops_ms: dict[str, float] = {}
    for row in result.ops:
        ops_ms[row.op] = ops_ms.get(row.op, 0.0) + row.ms
    estimate: RowSource = "interpolated"
    for source in ("projected", "extrapolated"):
        if sum(row.ms for row in baseline.ops if row.source == source) > NOTABLE_SHARE * baseline.total_ms:
            estimate = source
    return Figures(
        gpu=result.gpu,
        source="measured" if result.source == "measured" else estimate,
        ms=result.total_ms,
        baseline_ms=baseline.total_ms if result.what_if else None,
        wall_ms=result.wall_ms,
        compute_ms=result.compute_ms,
        comm_ms=result.comm_ms,
        host_ms=result.host_ms,
        step_ms=result.step_ms,
        tokens_per_s=result.tokens_per_s,
        gpus=result.gpus,
        tokens_per_s_per_gpu=result.tokens_per_s_per_gpu,
        peak_gib=result.memory_gib.peak,
        fits=result.fits,
        ops_ms=ops_ms,
        versions=result.versions,
        warnings=result.warnings,
    )
