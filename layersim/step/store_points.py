"""Turns a measurement into a point of the store."""

from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean

from layersim.backends import find_backend
from layersim.backends.fingerprint import fingerprint
from layersim.estimate.records import MeasuredStep, Sample, Series
from layersim.measure.step.job import Job, Measurement, Timing
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.request.training import PHASES, RECOMPUTE
from layersim.spec.request.values import Values
from layersim.spec.request.workload import describe_seqlens
from layersim.step.checks import SourceDigests
from layersim.step.rows import merged_kernels


def series_of(
    op: str, name: str, values: Values, plugin_code: str | None = None, dtype: str = "bf16", phase: str = ""
) -> Series:
    backend = find_backend(op, name)
    library, version = backend.library.installed or ("", "")
    code = plugin_code or fingerprint(backend, phase in PHASES)
    return Series(op, name, library, version, code, dtype, OPS[op].setting(values), phase)


def subject_of(job: Job) -> str:
    plan = job.plan
    chunks = f" in chunks of {plan.chunk:,}" if plan.chunk else ""
    dtype = f", {plan.precision.dtype}" if plan.precision.dtype != "bf16" else ""
    dtype += ", FP8 KV" if plan.precision.kv_dtype == "fp8" else ""
    layout, work = plan.rank.parallelism, f"{describe_seqlens(plan.seqlens)}{chunks}{dtype}"
    return ", ".join([plan.rank.config.name, layout.describe_replica(), work, *plan.mode.describe(layout)])


def point_of(job: Job, found: Measurement, digests: SourceDigests) -> MeasuredStep:
    def grouped(timings: Sequence[Timing]) -> dict[tuple[Series, Shape], list[Timing]]:
        groups: dict[tuple[Series, Shape], list[Timing]] = {}
        for timing in timings:
            call = job.plan.calls[timing.position]
            if call.phase == RECOMPUTE:  # estimates take the forward call's time
                continue
            code, dtype = digests.get((call.op, timing.backend)), OPS[call.op].dtype(call.shape)
            series = series_of(call.op, timing.backend, timing.values, code, dtype, call.phase)
            groups.setdefault((series, call.shape), []).append(timing)
        return groups

    def sample(series: Series, shape: Shape, alike: list[Timing], calls: int, rested: Sequence[Timing]) -> Sample:
        return Sample(
            series,
            shape,
            ms=fmean(timing.ms for timing in alike),
            kernels=merged_kernels((kernel for timing in alike for kernel in timing.kernels), 1 / len(alike)),
            scratch_bytes=min(timing.footprint.scratch_bytes for timing in alike),
            clock_mhz=0 if job.plan.mode.keeps_clock else fmean(timing.clock_mhz or 0 for timing in alike),
            calls=calls,
            rested_ms=fmean(timing.ms for timing in rested) if rested else None,
            saved_bytes=min(timing.footprint.saved_bytes for timing in alike),
            keeps=alike[0].footprint.keeps,
        )

    rested = grouped(found.rested)
    samples = [sample(*key, alike, len(alike), rested.get(key, ())) for key, alike in grouped(found.calls).items()]
    samples += [sample(*key, alike, 0, ()) for key, alike in grouped(found.alternatives).items()]
    return MeasuredStep(
        subject=subject_of(job),
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        wall_ms=found.period_ms or found.wall_ms,
        clock_mhz=found.load.clock_mhz or 0,
        power_w=found.load.power_w,
        rested_clock_mhz=found.rested[0].clock_mhz if found.rested else None,
        samples=tuple(sample for sample in samples if sample.ms > 0),
        graph_ms=found.graph_ms,
        by_turns=job.lock_file is not None,
        usual_clock_mhz=found.usual_clock_mhz,
    )
