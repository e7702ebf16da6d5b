"""Chooses the fastest backend for each op of a step, and then the built-in fused kernels that shorten it further."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from layersim.backends import Backend, find_backend, fused_backends
from layersim.backends.selection import Choice, not_installed
from layersim.measure.workers.worker import Progress
from layersim.ops import OPS, find_op
from layersim.ops.fusion import JOIN
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.options import Request
from layersim.spec.request.what_if import named_ops
from layersim.spec.results.comparison import BackendTime, OpRanking
from layersim.spec.results.step import least_sure
from layersim.step import backend_times
from layersim.step.evaluate import evaluate
from layersim.step.setup import Setup, make_setup

MARGIN = 0.02
"""A backend must win by this much to replace the one in use, which keeps noise out of a preset."""
APART = "apart"
"""In the ranking of a fused op, it stands for the parts, each with its own fastest backend."""

Ranking = tuple[list[OpRanking], list[str]]
"""The rankings, and warnings about them."""


def chosen_setup(request: Request, local: Card | None, progress: Progress) -> Setup:
    """Like `make_setup`, but it also carries out `--preset fastest`."""
    setup = make_setup(request, local)
    return with_fastest(setup, *rank_backends(setup, progress, ops_named_in(request))) if request.fastest else setup


def ops_named_in(request: Request) -> list[str]:
    return [*request.backends, *named_ops(request.what_if)]


def rank_backends(setup: Setup, progress: Progress, named: Collection[str] = (), try_all: bool = False) -> Ranking:
    """An op whose backend the request names is not ranked, and the `named` ops are never fused with others.

    Unless `try_all`, a GPU times only the backends that the card's stored times cannot tell apart.
    """
    stored = setup if setup.estimator else None if try_all else _estimated_twin(setup)
    if setup.estimator:
        times, warnings = backend_times.estimated(setup), []
    elif stored:
        times, warnings = _shortlisted(setup, stored, progress)
    else:
        times, warnings = backend_times.measured(setup, backend_times.candidates(setup, not_installed), progress)
    ranking, kernels = ranked(times, setup.choice), list(_fused_kernels(setup))
    held = [kernel for kernel in kernels if _parts(kernel.op) & {part for op in named for part in _parts(op)}]
    if ops := dict.fromkeys(OPS[kernel.op].joins or kernel.op for kernel in held):
        warnings.append(f"not tried, so that the ops which you named keep their own rows: {listing(ops, 'and')}")
    free = [kernel for kernel in kernels if kernel not in held]
    fusions, failures = _ranked_fusions(stored or setup, ranking, free, progress)
    if stored and not setup.estimator:
        measured, failures = _ranked_fusions(setup, [*ranking, *fusions], list(failures), progress)
        fusions += measured
    if setup.estimator:
        return [*ranking, *fusions], [*warnings, *backend_times.unmeasured_warnings(setup, list(failures))]
    return [*ranking, *fusions], [*warnings, *(f"left out: {error}" for error in failures.values())]


def ranked(times: Mapping[tuple[str, str], BackendTime], choice: Choice) -> list[OpRanking]:
    ranking = []
    for op in dict.fromkeys(op for op, _ in times):
        found = sorted((time for (of, _), time in times.items() if of == op), key=lambda time: time.ms)
        current = APART if (op, APART) in times else next(name for (_, of), name in choice.items() if of == op)
        current_ms = times[op, current].ms if (op, current) in times else float("inf")
        fastest = found[0].backend if found[0].ms < (1 - MARGIN) * current_ms else current
        ranking.append(OpRanking(op, current, fastest, tuple(found)))
    return ranking


def with_fastest(setup: Setup, ranking: Iterable[OpRanking], warnings: Iterable[str] = ()) -> Setup:
    """A backend that declines one of this step's shapes leaves the preset's in place.

    The fastest backends are not meant to match any engine, so none of them is a stand-in.
    """
    fastest = {entry.op: entry for entry in ranking if entry.fastest != APART}
    if fused := {op: entry.fastest for op, entry in fastest.items() if entry.current == APART}:
        setup = make_setup(setup.request, None if setup.estimator else setup.card, fused)

    def chosen(op: str, name: str) -> str:
        shapes = [call.shape for call in setup.plan.calls if call.op == op]
        if op not in fastest or find_backend(op, fastest[op].fastest).why_not_shapes(shapes, setup.card.is_cpu):
            return name
        return fastest[op].fastest

    choice = {(block, op): chosen(op, name) for (block, op), name in setup.choice.items()}
    return replace(setup, preset="fastest", choice=choice, warnings=(*setup.warnings, *warnings), stand_ins={})


def _estimated_twin(setup: Setup) -> Setup | None:
    """The same step as an estimate, if this card's stored times cover it."""
    with suppress(LayersimError):
        request = replace(setup.request, gpu=setup.card.key, device=None, trace=None, what_if={}, real_ranks=False)
        if not setup.card.is_cpu and (twin := make_setup(request, None)).estimate():
            return twin
    return None


def _shortlisted(setup: Setup, stored: Setup, progress: Progress) -> tuple[backend_times.Times, list[str]]:
    """The step that is timed runs the favourites, so a backend that is sure to lose is never compiled."""
    usable = backend_times.candidates(setup, not_installed)
    times = backend_times.estimated(stored, usable)
    close = backend_times.close_calls(usable, times)
    favourites = with_fastest(setup, ranked(times, setup.choice))
    measured, warnings = backend_times.measured(favourites, close, progress) if close else ({}, [])
    timed = {op for op, _ in measured}
    return {key: time for key, time in times.items() if key[0] not in timed} | measured, warnings


def _parts(op: str) -> set[str]:
    """The families of the ops that this one stands for. A name that is no op's, such as a collective's, has none."""
    with suppress(LayersimError):
        found = find_op(op)
        return {OPS[part].family for part in (found.joins or found.name).split(JOIN) if part in OPS}
    return set()


def _fused_kernels(setup: Setup) -> Iterator[Backend]:
    """The built-in fused kernels that could replace some of this step's calls, those with the most parts first."""
    plan = setup.plan
    called, apart = {call.op for call in plan.calls}, {op for _, op in plan.precision.apart}
    obstacle = plan.mode.obstacle(lambda backend: None if setup.estimator else not_installed(backend))
    for backend in sorted(fused_backends(), key=lambda backend: -backend.op.count(JOIN)):
        placed = backend.op in apart or (backend.op not in called and called.issuperset(backend.op.split(JOIN)))
        if placed and not (backend.why_not_card(setup.card) or obstacle(backend)):
            yield backend


def _ranked_fusions(
    setup: Setup, singles: list[OpRanking], kernels: list[Backend], progress: Progress
) -> tuple[list[OpRanking], dict[Backend, LayersimError]]:
    """Tries each kernel in the whole step, beside those that were kept, because fusing changes what can overlap.

    For the same reason, one that lost is tried once more if another was kept after it. Also returns the errors
    of the kernels that fail or have no stored times.
    """
    ranking: dict[str, OpRanking] = {}
    tried_at_ms, failures = dict[str, float](), dict[Backend, LayersimError]()
    best_ms = evaluate(with_fastest(setup, singles), progress).compute_ms if kernels else 0.0
    for op in [*dict.fromkeys(kernel.op for kernel in kernels)] * 2:
        if tried_at_ms.get(op) == best_ms or (op in ranking and ranking[op].fastest != APART):
            continue
        tried_at_ms[op], kept = best_ms, [*singles, *ranking.values()]
        trials = []
        for kernel in (kernel for kernel in kernels if kernel.op == op and kernel not in failures):
            try:
                trials.append(_trial(setup, kept, kernel, progress))
            except LayersimError as error:
                failures[kernel] = error
        if best := min(filter(None, trials), key=lambda trial: trial[0], default=None):
            step_ms, own = best
            # The parts are charged with all that the step loses without the kernel.
            apart = replace(own, backend=APART, ms=max(0.0, own.ms + best_ms - step_ms))
            [ranking[op]] = ranked({(op, own.backend): own, (op, APART): apart}, setup.choice)
            best_ms = best_ms if ranking[op].fastest == APART else step_ms
    return list(ranking.values()), failures


def _trial(
    setup: Setup, kept: list[OpRanking], kernel: Backend, progress: Progress
) -> tuple[float, BackendTime] | None:
    """The step's time with this kernel, and the kernel's own time. None if the step has no place for it."""
    trial = with_fastest(setup, [*kept, OpRanking(kernel.op, APART, kernel.name, ())])
    if kernel not in trial.backends:
        return None
    result, family = evaluate(trial, progress), OPS[kernel.op].family
    rows = [row for row in result.ops if (row.op, row.backend) == (family, kernel.name)]
    own_ms, source = sum(row.ms + row.overlapped_ms for row in rows), least_sure(row.source for row in rows)
    return result.compute_ms, BackendTime(kernel.name, own_ms, source)
