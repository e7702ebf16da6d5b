"""Measures or estimates a step whose backends have been chosen."""

from dataclasses import replace

from layersim.measure.workers.worker import SHARED, Progress, Worker
from layersim.spec.results.step import Result
from layersim.step.estimated import estimated
from layersim.step.setup import Setup


def evaluate(setup: Setup, progress: Progress, worker: Worker = SHARED) -> Result:
    """A measured result keeps its calls' times. Those of an estimate can be looked up again."""
    if setup.estimator:
        return estimated(setup)
    # An estimate need not wait for the code that measures.
    from layersim.step.measured import result_of, run_job

    found, warnings = run_job(setup, progress, worker=worker)
    return replace(result_of(setup, found, warnings), call_costs=tuple((c.ms, c.kernels) for c in found.calls))
