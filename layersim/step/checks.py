"""Checks a user's kernel, or any backend that asks for it, against its reference before it is timed."""

from collections.abc import Iterable
from dataclasses import replace

from layersim.backends import Backend, plugins
from layersim.measure.modes import MEASURING
from layersim.measure.workers.worker import SHARED, Progress
from layersim.ops import OPS
from layersim.planning.modes import Mode
from layersim.planning.plan import Plan
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError

SourceDigests = dict[tuple[str, str], str]
"""A digest of the source of each plug-in, by op and backend name."""


def needs_check(backend: Backend) -> bool:
    return backend.check_first or plugins.is_plugin(backend)


def require_correct(
    plan: Plan, used: Iterable[Backend], card: Card, timeout_s: float, progress: Progress
) -> SourceDigests:
    """Raises unless each of the `used` backends that needs a check matches the reference."""
    to_check = {(backend.op, backend.name): backend for backend in used if needs_check(backend)}
    own = {key: backend for key, backend in to_check.items() if plugins.is_plugin(backend)}
    if len(own) > 0 and SHARED.call(plugins.edited_since_import, progress=progress):
        SHARED.stop()
    for (op, name), backend in to_check.items():
        if OPS[op].communicates:  # the ranks check it together, once they are connected
            continue
        shapes, _ = trials(backend, plan.calls, plan.mode)
        job = MEASURING[plan.mode.name].check
        verdict = SHARED.call(job, op, name, shapes, card, timeout_s=timeout_s, progress=progress)
        if verdict.status == "skipped":
            raise LayersimError(verdict.reason)
        if verdict.status != "passed":
            raise LayersimError(f"{op} backend {name} does not match the reference: {verdict.reason}")
    return {key: SHARED.call(plugins.source_digest, backend.run) for key, backend in own.items()}


def trials(backend: Backend, calls: Iterable[Call], mode: Mode) -> tuple[list[Shape], str | None]:
    """Returns the shapes to check the backend at and, if it accepts none, the reason.

    A kernel that declines all the trial lengths, such as one for few tokens, is checked at the calls' own shapes.
    """
    own = dict.fromkeys(call.shape for call in calls if call.op == backend.op)
    kinds = dict.fromkeys(replace(shape, tokens=0, lengths=(), prefixes=()) for shape in own)
    shapes = [shape for kind in kinds for shape in MEASURING[mode.name].trials(OPS[backend.op], kind)]
    accepted = [shape for shape in shapes if not backend.why_not_shapes([shape])]
    accepted = accepted or [shape for shape in own if not backend.why_not_shapes([shape])]
    return accepted, None if accepted else backend.why_not_shapes(shapes)
