"""Holds backends against their references, at a model's own head counts and widths."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from layersim.backends import Backend, backends_for, find_in_family, plugins
from layersim.backends.selection import NO_BACKWARD, for_other_variants, not_installed
from layersim.measure.op.checking import check, trial_shapes
from layersim.measure.training.checking import check_training, training_trials
from layersim.measure.workers.pool import Pool, Task
from layersim.measure.workers.worker import SHARED, Progress, quiet
from layersim.ops import OPS, Op, find_op
from layersim.planning.plan import Plan, make_plan
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import GIB, Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.catalog import load_model
from layersim.spec.models.config import DTYPES, MoeSpec, Relu2MoeSpec
from layersim.spec.models.precision import Precision
from layersim.spec.request.options import ModelSource, Options, Request, check_mode_name, make_request
from layersim.spec.results.verdict import Verdict
from layersim.step.planning import fused_plan
from layersim.step.target import local_device

GPU_MODEL = "qwen35-122b", 4
GPU_ROBOTS = "groot-n1.6", "pi0.5", "lingbot-vla"
ROBOT_DTYPES = "bf16", "fp8-tensor"
CPU_MODEL = "tiny", 1
SLOW_OPS = ("gdn", "attention", "gdn_l2", "kda", "comba", "dplr", "ssd", "row_gdn")
MIXER_HOST = "qwen35-9b"
"""The model whose head counts `calibrate` compiles too."""
MIXER_MODELS = ("mamba2-2.7b", 2), ("nemotron-h-56b", 8)
"""With a group that is split over the ranks, and with whole ones."""
FP32_COPIES = 6
"""Checking holds the inputs twice in bf16 and once in fp32, and both results."""
GRAPH_BYTES = 3 * GIB
"""For what a reference saves for its backward pass."""


def verify(
    model: ModelSource | None = None,
    *,
    tp: int | None = None,
    ep: bool = False,
    dtype: str | None = None,
    mixer: str | None = None,
    mode: str = "prefill",
    ops: Iterable[str] = (),
    backends: Mapping[str, str | Iterable[str]] | None = None,
    device: str | None = None,
    timeout: float | None = None,
    progress: Progress = quiet,
) -> list[Verdict]:
    """Checks the `backends` named and all those of `ops`; with neither, all. An op stands for its variants too.

    Without a model or a dtype, it takes a language model and a robot model in each dtype. The ops of other
    mixers and of Nemotron-H are checked when they are named, or a `model` or `mixer` that has them is.
    A backend that cannot run here is skipped, unless it was asked for by name: then it fails.
    With `mode="train"`, the calls are those of a training step in bf16, and every gradient is checked too.
    """
    request = make_request(model or CPU_MODEL[0], dtype="bf16", device=device, timeout=timeout)
    training = check_mode_name(mode) == "train"
    kinds = [
        find_in_family(op, name)
        for op, names in (backends or {}).items()
        for name in ([names] if isinstance(names, str) else names)
    ]
    asked = [find_op(op).name for op in ops]
    wanted_ops = [*asked, *(find_op(op).name for op in backends or {})]
    card = local_device(request.device, progress)
    given: Options = {"tp": tp, "ep": ep, "dtype": dtype, "mixer": mixer, "mode": mode}
    requests = [make_request(model, **given)] if model else _default_requests(card, given, training)
    calls = _with_wanted([call for each in requests for call in _calls(each)], wanted_ops, not model, card, mode)
    used = _used_ops(calls, wanted_ops, requests[0].config.name)
    named = [backend for kin in kinds for backend in _called(kin, used)]
    chosen = [op for op in used if op.name in asked or op.family in asked] if asked or named else used
    every = [backend for op in chosen for backend in backends_for(op.name, with_plugins=True).values()]
    verdicts, tasks = _planned([*every, *named], named, calls, card, training)
    with Pool(card.memory_bytes, request.timeout_s) as pool:
        for task, outcome in pool.run(tasks, progress):
            key = task.args[0], task.args[1]
            found = Verdict(*key, "failed", reason=str(outcome)) if isinstance(outcome, LayersimError) else outcome
            verdicts[key] = _worse(verdicts[key], found)
    return [replace(verdict, on_cpu=card.is_cpu) for verdict in verdicts.values() if verdict]


def _default_requests(card: Card, given: Options, training: bool) -> list[Request]:
    (name, tp), dtype = CPU_MODEL if card.is_cpu else GPU_MODEL, given["dtype"]
    split: Options = given | {"tp": tp if given["tp"] is None else given["tp"]}
    dtypes = [dtype] if dtype else ["bf16"] if card.is_cpu or training else DTYPES
    requests = [make_request(name, **(split | {"dtype": each})) for each in dtypes]
    if card.is_cpu or given["mixer"] or training:
        return requests
    return requests + [make_request(robot, dtype=dtype or each) for robot in GPU_ROBOTS for each in ROBOT_DTYPES]


def _with_wanted(calls: list[Call], wanted_ops: list[str], any_model: bool, card: Card, mode: str) -> list[Call]:
    """Adds calls of the ops that were named and that the models lack."""
    if "gdn_l2" in wanted_ops:  # it is for benchmarks, so no model calls it
        calls = calls + [replace(call, op="gdn_l2") for call in calls if call.op == "gdn"]
    missing = set(wanted_ops) - {name for call in calls for name in (call.op, OPS[call.op].family)}
    if any_model and missing:
        calls = calls + [call for call in _mixer_calls(card, mode) if call.op in missing]
    return calls


def _used_ops(calls: list[Call], wanted_ops: list[str], model_name: str) -> list[Op]:
    used = [op for op in OPS.values() if any(call.op == op.name for call in calls)]
    for wanted in wanted_ops:
        if not any(wanted in (each.name, each.family) for each in used):
            families = listing(dict.fromkeys(each.family for each in used), "and")
            raise LayersimError(f"{model_name} has no {wanted} op; it has {families}")
    return used


def _called(kin: tuple[Backend, ...], used: list[Op]) -> list[Backend]:
    """`kin` are the backends that one `--backend OP=NAME` stands for."""
    if found := [backend for backend in kin if OPS[backend.op] in used]:
        return found
    raise for_other_variants(kin, [op for op in used if op.family == OPS[kin[0].op].family])


def _planned(
    backends: list[Backend], named: list[Backend], calls: list[Call], card: Card, training: bool
) -> tuple[dict[tuple[str, str], Verdict | None], list[Task]]:
    """A verdict for each backend that cannot run and None for the others, and their tasks with the slow ones first."""
    verdicts: dict[tuple[str, str], Verdict | None] = {}
    tasks: list[Task] = []
    for key, backend in {(b.op, b.name): b for b in backends}.items():
        shapes, reason = _trials(backend, calls, training)
        forward_only = NO_BACKWARD if training and not backend.trains else None
        if reason := forward_only or backend.why_not_card(card) or not_installed(backend) or reason:
            verdicts[key] = Verdict(*key, "failed" if backend in named else "skipped", reason=reason)
        else:
            verdicts[key] = None
            tasks += _tasks(backend, shapes, card, training)
    return verdicts, sorted(tasks, key=lambda task: task.args[0] not in SLOW_OPS)


def _tasks(backend: Backend, shapes: list[Shape], card: Card, training: bool) -> Iterator[Task]:
    """One for each dtype."""
    # Backends that compile in seconds share a worker, and so its import of their library.
    alone = backend.op in SLOW_OPS or backend.library.name == "compile"
    family = (backend.op, backend.name) if alone else backend.library.name
    op = OPS[backend.op]
    for kind in dict.fromkeys(map(op.dtype, shapes)):
        alike = [shape for shape in shapes if op.dtype(shape) == kind]
        gpu_bytes = FP32_COPIES * (1 + op.fp8_math) * round(max(map(op.bytes, alike)))
        job, gpu_bytes = (check_training, 2 * gpu_bytes + GRAPH_BYTES) if training else (check, gpu_bytes)
        yield Task(job, (op.name, backend.name, alike, card), gpu_bytes, family, forget_tuning=True)


def _mixer_calls(card: Card, mode: str) -> list[Call]:
    """Calls of the ops that the default models lack. The squared-ReLU experts take the default model's sizes."""
    name, tp = CPU_MODEL if card.is_cpu else GPU_MODEL
    config = load_model(name)
    ungated = {
        block: Relu2MoeSpec(**spec.model_dump(exclude={"type"}))
        for block, spec in config.blocks.items()
        if isinstance(spec, MoeSpec)
    }
    requests = [make_request(config.model_copy(update={"blocks": {**config.blocks, **ungated}}), tp=tp, mode=mode)]
    host = name if card.is_cpu else MIXER_HOST
    requests += [make_request(host, mixer=mixer, mode=mode) for mixer in ("kda", "comba", "dplr")]
    requests += [make_request(model, tp=ranks, mode=mode) for model, ranks in MIXER_MODELS]
    return [call for request in requests for call in _calls(request)]


def _worse(first: Verdict | None, second: Verdict) -> Verdict:
    """One verdict for a backend's dtypes."""
    both = [verdict for verdict in (first, second) if verdict]
    if reasons := [verdict.reason for verdict in both if verdict.status == "failed"]:
        return Verdict(second.op, second.backend, "failed", reason="\n".join(reasons))
    return max(both, key=lambda verdict: verdict.error or 0)


def _calls(request: Request) -> tuple[Call, ...]:
    """Both with the quantisers fused and with them apart. In training, with merged and with separate projections."""
    plan = fused_plan(request)
    if request.training:
        separate = replace(request, training=replace(request.training, separate_projections=True))
        return (*plan.block_calls, *fused_plan(separate).block_calls)
    apart = frozenset((call.block, call.op) for call in plan.calls if OPS[call.op].fused)
    unfused = make_plan(plan.rank, plan.layers, plan.seqlens, None, Precision(request.dtype, apart)) if apart else plan
    return (*plan.calls, *unfused.calls)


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
        shapes, _ = _trials(backend, plan.calls, plan.training is not None)
        job = check_training if plan.training else check
        verdict = SHARED.call(job, op, name, shapes, card, timeout_s=timeout_s, progress=progress)
        if verdict.status == "skipped":
            raise LayersimError(verdict.reason)
        if verdict.status != "passed":
            raise LayersimError(f"{op} backend {name} does not match the reference: {verdict.reason}")
    return {key: SHARED.call(plugins.source_digest, backend.run) for key, backend in own.items()}


def _trials(backend: Backend, calls: Iterable[Call], training: bool) -> tuple[list[Shape], str | None]:
    """The shapes to try, or why there are none."""
    kinds = dict.fromkeys(replace(c.shape, tokens=0, lengths=(), prefixes=()) for c in calls if c.op == backend.op)
    shapes = [
        shape for kind in kinds for shape in (training_trials if training else trial_shapes)(OPS[backend.op], kind)
    ]
    accepted = [shape for shape in shapes if not backend.why_not_shapes([shape])]
    return accepted, None if accepted else backend.why_not_shapes(shapes)
