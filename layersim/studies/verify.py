"""Holds backends against their references, at a model's own head counts and widths."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from layersim.backends import Backend, backends_for, find_backend, plugins
from layersim.backends.selection import not_installed
from layersim.blocks.plan import Plan, make_plan
from layersim.measure.checking import check, trial_shapes
from layersim.measure.pool import Pool, Task
from layersim.measure.worker import SHARED, Progress, quiet
from layersim.ops import OPS, find_op
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request import ModelSource, make_request
from layersim.spec.verdict import Verdict
from layersim.studies.target import local_device

GPU_MODEL = "qwen35-122b", 4
CPU_MODEL = "tiny", 1
SLOW_OPS = ("gdn", "attention")
FP32_COPIES = 6
"""Checking holds the inputs twice in bf16 and once in fp32, and both results."""


def verify(
    model: ModelSource | None = None,
    *,
    tp: int | None = None,
    ep: bool = False,
    ops: Iterable[str] = (),
    backends: Mapping[str, str | Iterable[str]] | None = None,
    device: str | None = None,
    timeout: float | None = None,
    progress: Progress = quiet,
) -> list[Verdict]:
    """Checks the `backends` named and all those of `ops`; with neither, all but the experimental ones.

    A backend that cannot run here is skipped, unless it was asked for by name: then it fails.
    """
    request = make_request(model or CPU_MODEL[0], device=device, timeout=timeout)
    named = [
        find_backend(op, name)
        for op, names in (backends or {}).items()
        for name in ([names] if isinstance(names, str) else names)
    ]
    asked = [find_op(op).name for op in ops]
    card = local_device(request.device, progress)
    if model is None:
        model, default_tp = CPU_MODEL if card.is_cpu else GPU_MODEL
        tp = default_tp if tp is None else tp
    request = make_request(model, tp=tp, ep=ep, timeout=timeout, dtype="bf16")
    calls = make_plan(request.rank, request.layers, request.seqlens).calls
    used = [op for op in OPS if any(call.op == op for call in calls)]
    if absent := [op for op in (*asked, *(backend.op for backend in named)) if op not in used]:
        raise LayersimError(f"{request.config.name} has no {absent[0]} op; it has {listing(used, 'and')}")
    every = [b for op in (asked if asked or named else used) for b in backends_for(op, with_plugins=True).values()]

    verdicts: dict[tuple[str, str], Verdict | None] = {}
    tasks = []
    for backend in {(b.op, b.name): b for b in (*every, *named)}.values():
        shapes, reason = _trials(backend, calls)
        verdicts[backend.op, backend.name] = None
        if backend.check_first and not asked and backend not in named:
            reason = "it is experimental (name it, or its op, to check it)"
        if reason := backend.why_not_card(card) or not_installed(backend) or reason:
            verdict = Verdict(backend.op, backend.name, "failed" if backend in named else "skipped", reason=reason)
            verdicts[backend.op, backend.name] = verdict
        else:
            gpu_bytes = FP32_COPIES * round(max(map(OPS[backend.op].bytes, shapes)))
            # Backends that compile in seconds share a worker, and so its import of their library.
            family = backend.library.name if backend.op not in SLOW_OPS else (backend.op, backend.name)
            tasks.append(Task(check, (backend.op, backend.name, shapes, card), gpu_bytes, family, forget_tuning=True))
    tasks.sort(key=lambda task: task.args[0] not in SLOW_OPS)
    with Pool(card.memory_bytes, request.timeout_s) as pool:
        for task, outcome in pool.run(tasks, progress):
            op, name = task.args[:2]
            failed = isinstance(outcome, LayersimError)
            verdicts[op, name] = Verdict(op, name, "failed", reason=str(outcome)) if failed else outcome
    return [verdict for verdict in verdicts.values() if verdict]


def needs_check(backend: Backend) -> bool:
    return backend.check_first or plugins.is_plugin(backend)


def require_correct(
    plan: Plan, used: Iterable[Backend], card: Card, timeout_s: float, progress: Progress
) -> dict[tuple[str, str], str]:
    """An unproven kernel gets no time until it has matched the reference. Returns each plug-in's source digest."""
    unproven = {(backend.op, backend.name): backend for backend in used if needs_check(backend)}
    own = {key: backend for key, backend in unproven.items() if plugins.is_plugin(backend)}
    if len(own) > 0 and SHARED.call(plugins.edited_since_import, progress=progress):
        SHARED.stop()
    for (op, name), backend in unproven.items():
        shapes, _ = _trials(backend, plan.calls)
        verdict = SHARED.call(check, op, name, shapes, card, timeout_s=timeout_s, progress=progress)
        if verdict.status != "passed":
            raise LayersimError(f"{op} backend {name} does not match the reference: {verdict.reason}")
    return {key: SHARED.call(plugins.source_digest, backend.run) for key, backend in own.items()}


def _trials(backend: Backend, calls: Iterable[Call]) -> tuple[list[Shape], str | None]:
    """The shapes to try, or why there are none."""
    kinds = dict.fromkeys(replace(c.shape, tokens=0, lengths=(), prefixes=()) for c in calls if c.op == backend.op)
    shapes = [shape for kind in kinds for shape in trial_shapes(OPS[backend.op], kind)]
    accepted = [shape for shape in shapes if not backend.why_not_shapes([shape])]
    return accepted, None if accepted else backend.why_not_shapes(shapes)
