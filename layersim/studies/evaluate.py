"""What the studies do with a request, whether it is one step or a stream of requests."""

from collections.abc import Collection

from layersim.measure.workers.worker import SHARED, Progress, Worker
from layersim.serving import run as stream
from layersim.serving import setup as serving
from layersim.serving.setup import ServingSetup
from layersim.spec.cards import Card
from layersim.spec.request.options import Request
from layersim.spec.request.what_if import Gains
from layersim.spec.results.comparison import OpRanking
from layersim.spec.results.step import Result
from layersim.step import assumed_calls, fastest
from layersim.step import evaluate as step
from layersim.step.setup import Setup, make_setup


def setup_of(request: Request, local: Card | None) -> Setup:
    """With `--preset fastest`, the backends are still those of the default preset."""
    return (serving.make_serving_setup if request.stream else make_setup)(request, local)


def prepare(request: Request, local: Card | None, progress: Progress, named: Collection[str] = ()) -> Setup:
    """`named` are further ops that `--preset fastest` must not fuse, because the answer is about them."""
    setup = setup_of(request, local)
    if not request.fastest:
        return setup
    named = [*named, *fastest.ops_named_in(request)]
    if isinstance(setup, ServingSetup):
        return serving.with_each_steps_fastest(setup, progress, named, {})
    return fastest.with_fastest(setup, *fastest.rank_backends(setup, progress, named))


def rank_backends(setup: Setup, progress: Progress) -> fastest.Ranking:
    """Tries every backend, for a preset that has one for each op."""
    named = fastest.ops_named_in(setup.request)
    if isinstance(setup, ServingSetup):
        return serving.rank_for_preset(setup, progress, named)
    return fastest.rank_backends(setup, progress, named, try_all=True)


def with_fastest(setup: Setup, ranking: list[OpRanking], warnings: list[str]) -> Setup:
    if isinstance(setup, ServingSetup):
        return setup.with_fastest(dict.fromkeys(setup.ranked_steps, ranking), warnings)
    return fastest.with_fastest(setup, ranking, warnings)


def evaluate(setup: Setup, progress: Progress, worker: Worker = SHARED) -> Result:
    if isinstance(setup, ServingSetup):
        return stream.run_stream(setup, progress, worker)
    return step.evaluate(setup, progress, worker)


def with_what_if(setup: Setup, result: Result, gains: Gains) -> Result:
    if isinstance(setup, ServingSetup):
        return stream.with_what_if(setup, result, gains)
    return assumed_calls.with_what_if(setup, result, gains)
