"""The two halves of every question: settle the backends, then measure or estimate."""

from dataclasses import replace

from layersim.measure.workers.worker import Progress
from layersim.spec.cards import Card
from layersim.spec.request.options import Request
from layersim.spec.results.step import Result
from layersim.step.estimated import estimated
from layersim.step.fastest import rank_backends
from layersim.step.measured import measured
from layersim.step.setup import Setup, make_setup


def prepare(request: Request, local: Card | None, progress: Progress) -> Setup:
    setup = make_setup(request, local)
    if not request.fastest:
        return setup
    ranking, warnings = rank_backends(setup, progress)
    return with_fastest(setup, {entry.op: entry.fastest for entry in ranking}, warnings)


def with_fastest(setup: Setup, fastest: dict[str, str], warnings: list[str]) -> Setup:
    choice = {(block, op): fastest.get(op, name) for (block, op), name in setup.choice.items()}
    return replace(setup, preset="fastest", choice=choice, warnings=(*setup.warnings, *warnings))


def evaluate(setup: Setup, progress: Progress) -> Result:
    return estimated(setup, setup.estimator) if setup.estimator else measured(setup, progress)
