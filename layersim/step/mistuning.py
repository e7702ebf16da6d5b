"""Notices a kernel whose autotuner kept bad tiles, by comparing its time with the shipped measurements."""

from layersim.backends import find_backend
from layersim.estimate import store
from layersim.estimate.estimator import estimator_of
from layersim.measure.step.job import Job, Measurement
from layersim.spec.errors import LayersimError

SLOWER = 1.4
"""This is well beyond an estimate's error, and below the factor of 2 to 3 that bad tiles cost."""


def why_mistuned(job: Job, found: Measurement) -> str | None:
    """Judges only backends whose tuning a busy host upsets, at versions and shapes that the shipped data covers."""
    for (block, op), name in job.choice.items():
        backend = find_backend(op, name)
        if not backend.tunes_alone or not (shipped := store.read(job.card.key, store.SHIPPED, shipped=False)).card:
            continue
        estimator = estimator_of(shipped)
        calls = [(job.plan.calls[timing.position], timing.ms) for timing in found.calls]
        own = [(call, ms) for call, ms in calls if (call.block, call.op) == (block, op)]
        try:
            surfaces = estimator.surfaces({call: backend for call, _ in own}, job.values)
        except LayersimError:
            continue
        throttle = estimator.throttle_at(found.load.clock_mhz)
        expected = [estimator.call(surfaces[call], call, job.values, throttle) for call, _ in own]
        same_version = all(backend.library.installed == (e.series.library, e.series.version) for e in expected)
        ratio = sum(ms for _, ms in own) / sum(each.ms for each in expected)
        if ratio > SLOWER and same_version and not any(each.extrapolated for each in expected):
            return (
                f"{op} backend {name} took {ratio:.1f} times as long as in the shipped measurements, so it was "
                "probably tuned on a busy host; delete the *.autotune.json files in Triton's cache and run again"
            )
    return None
