"""Chooses the fastest backend for each op of a step, and then the built-in fused kernels that shorten it further."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from layersim.backends import Backend, find_backend
from layersim.backends.selection import Choice, not_installed
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.options import Request
from layersim.spec.request.what_if import named_ops
from layersim.spec.results.comparison import BackendTime, OpRanking
from layersim.spec.results.step import Result
from layersim.step import fused_kernels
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
    from layersim.step import backend_times  # late, as it imports the code that measures

    setup = replace(setup, request=replace(setup.request, trace=None))  # a trial is not the step that was asked for
    stored = None if setup.estimator or try_all else _estimated_twin(setup)
    if setup.estimator:
        times, warnings = backend_times.estimated(setup), list[str]()
    elif stored:
        times, warnings = _shortlisted(setup, stored, progress)
    else:
        times, warnings = backend_times.measured(setup, backend_times.candidates(setup, not_installed), progress)
    ranking, kernels = ranked(times, setup.choice), list(fused_kernels.offered(setup))
    held = [kernel for kernel in kernels if fused_kernels.hides(kernel, named)]
    if ops := dict.fromkeys(OPS[kernel.op].joins or kernel.op for kernel in held):
        warnings.append(f"not tried, so that the ops which you named keep their own rows: {listing(ops, 'and')}")
    kernels = [kernel for kernel in kernels if kernel not in held]
    if stored and kernels:
        settled, kernels = _settled_by_the_store(setup, ranking, kernels)
        ranking += settled
    fusions, failures = _ranked_fusions(setup, ranking, kernels, progress)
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
    """Applies a ranking. Serving ranks on other steps, so an estimate skips each winner with no times for this one."""
    ranking, warnings = list(ranking), list(warnings)
    found = _estimable(setup, ranking) if setup.estimator else _applied(setup, ranking)
    if not found:
        kept = _stored_only(setup, ranking)
        if ops := [entry.op for entry in ranking if entry not in kept]:
            warnings.append(f"left out of a {setup.plan.mode.name} step, with no measurements: {listing(ops, 'and')}")
        found = _applied(setup, kept)
    return replace(found, warnings=(*found.warnings, *warnings))


def _estimable(setup: Setup, ranking: list[OpRanking]) -> Setup | None:
    with suppress(LayersimError):
        (found := _applied(setup, ranking)).estimate()
        return found
    return None


def _stored_only(setup: Setup, ranking: list[OpRanking]) -> list[OpRanking]:
    kept: list[OpRanking] = []
    for entry in ranking:
        if entry.fastest == entry.current or _estimable(setup, [*kept, entry]):
            kept.append(entry)
    return kept


def _applied(setup: Setup, ranking: list[OpRanking]) -> Setup:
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
    return replace(setup, preset="fastest", choice=choice, stand_ins={})


def _estimated_twin(setup: Setup) -> Setup | None:
    """The same step as an estimate, if this card's stored times cover it."""
    with suppress(LayersimError):
        request = replace(setup.request, gpu=setup.card.key, device=None, trace=None, what_if={}, real_ranks=False)
        if not setup.card.is_cpu and evaluate(twin := make_setup(request, None), quiet):
            return twin
    return None


def _shortlisted(
    setup: Setup, stored: Setup, progress: Progress
) -> tuple[dict[tuple[str, str], BackendTime], list[str]]:
    """The step that is timed runs the favourites, so a backend that is sure to lose is never compiled."""
    from layersim.step import backend_times

    usable = backend_times.candidates(setup, not_installed)
    times = backend_times.estimated(stored, usable)
    close = backend_times.close_calls(usable, times)
    favourites = _applied(setup, ranked(times, setup.choice))
    measured, warnings = backend_times.measured(favourites, close, progress) if close else ({}, [])
    timed = {op for op, _ in measured}
    return {key: time for key, time in times.items() if key[0] not in timed} | measured, warnings


def _settled_by_the_store(
    setup: Setup, singles: list[OpRanking], kernels: list[Backend]
) -> tuple[list[OpRanking], list[Backend]]:
    """Ranks the fused kernels whose stored times need no extrapolation, and returns the others, which must be timed."""
    with suppress(LayersimError):
        if stored := _estimated_twin(setup):  # made anew, so that it knows the times that were just measured
            fusions, failures = _ranked_fusions(stored, singles, kernels, quiet)
            unsure = {entry.op for entry in fusions if entry.times[0].source == "extrapolated"}
            unsure |= {kernel.op for kernel in failures}
            return [entry for entry in fusions if entry.op not in unsure], [k for k in kernels if k.op in unsure]
    return [], kernels


def _ranked_fusions(
    setup: Setup, singles: list[OpRanking], kernels: list[Backend], progress: Progress
) -> tuple[list[OpRanking], dict[Backend, LayersimError]]:
    """Tries each kernel in the whole step, beside those that were kept, because fusing changes what can overlap.

    For the same reason, one that lost is tried once more if another was kept after it. Also returns the errors
    of the kernels that fail or have no stored times.
    """
    if not kernels:
        return [], {}
    ranking, tried_beside, failures = dict[str, OpRanking](), dict[str, Result](), dict[Backend, LayersimError]()
    best = evaluate(_applied(setup, singles), progress)
    for op in [*dict.fromkeys(kernel.op for kernel in kernels)] * 2:
        if tried_beside.get(op) is best or (op in ranking and ranking[op].fastest != APART):
            continue
        tried_beside[op], kept, steps = best, [*singles, *ranking.values()], dict[Backend, Result]()
        for kernel in (kernel for kernel in kernels if kernel.op == op and kernel not in failures):
            try:
                trial = _applied(setup, [*kept, OpRanking(op, APART, kernel.name, ())])
                steps |= {kernel: evaluate(trial, progress)} if kernel in trial.backends else {}
            except LayersimError as error:
                failures[kernel] = error
        if steps:
            kernel = max(steps, key=lambda kernel: fused_kernels.saved_ms(best, steps[kernel]))
            own = fused_kernels.own_time(kernel, steps[kernel])
            # The parts are charged with all that the step loses without the kernel.
            apart = replace(own, backend=APART, ms=max(0.0, own.ms + fused_kernels.saved_ms(best, steps[kernel])))
            [ranking[op]] = ranked({(op, own.backend): own, (op, APART): apart}, setup.choice)
            best = best if ranking[op].fastest == APART else steps[kernel]
    return list(ranking.values()), failures
