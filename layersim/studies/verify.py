"""Checks backends against their references, at a model's own head counts and widths."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from layersim.backends import Backend, backends_for, find_backend, find_in_family, fused_backends, plugins
from layersim.backends.selection import for_other_variants, not_installed
from layersim.measure.modes import MEASURING, Measuring
from layersim.measure.workers.pool import Pool, Task
from layersim.measure.workers.worker import Progress, quiet
from layersim.ops import OPS, Op, find_op
from layersim.ops.fusion import JOIN
from layersim.planning.fusion import fused_calls
from layersim.planning.fusion_sites import CannotFuse
from layersim.planning.modes import Mode, mode_of, plan_of
from layersim.planning.plan import Plan
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.blocks import ClampedMoeSpec, MlaSpec, MoeSpec, Relu2MoeSpec
from layersim.spec.models.catalog import load_model
from layersim.spec.models.config import DTYPES, QuantizationSpec
from layersim.spec.models.precision import FOUR_BIT
from layersim.spec.request.decoding import Drafts
from layersim.spec.request.kernels import Kernel, kernel_names
from layersim.spec.request.options import ModelSource, Options, Request, check_mode_name, make_request
from layersim.spec.request.training import TRAINED_DTYPES
from layersim.spec.results.verdict import Verdict, Verdicts
from layersim.step.checks import trials
from layersim.step.fusions import NEEDS_RANKS, named_fusions, unfused_calls
from layersim.step.target import local_device

GPU_MODEL = "qwen35-122b", 4
GPU_ROBOTS = "groot-n1.6", "pi0.5", "lingbot-vla"
ROBOT_DTYPES = "bf16", "fp8-tensor"
CPU_MODEL = "tiny", 1
MXFP4_MODEL = "gpt-oss-120b"
MIXER_HOST = "qwen35-9b"
"""The model whose head counts `calibrate` compiles too."""
MIXER_MODELS = ("mamba2-2.7b", 2), ("nemotron-h-56b", 8)
"""With a group that is split over the ranks, and with whole ones."""
BF16_STATE_MODELS = ("qwen3-next-80b", 4), ("mamba2-2.7b", 1)
CHECKED_DRAFTS = 2
FP32_COPIES = 6
"""Checking holds the inputs twice in bf16 and once in fp32, and both results."""


class Checks(NamedTuple):
    """What is to be checked in one mode."""

    mode: Mode
    calls: list[Call]
    every: list[Backend]
    """These are skipped if they cannot run."""
    named: list[Backend]


def verify(
    model: ModelSource | None = None,
    *,
    tp: int | None = None,
    ep: bool = False,
    dtype: str | None = None,
    mixer: str | None = None,
    mode: str = "prefill",
    ops: Iterable[str] = (),
    backends: Mapping[str, Kernel | Iterable[Kernel]] | None = None,
    device: str | None = None,
    timeout: float | None = None,
    progress: Progress = quiet,
) -> Verdicts:
    """Checks the `backends` named and all those of `ops`; with neither, all. An op stands for its variants too.

    Without a model or a dtype, it takes a language model and a robot model in each dtype. The ops of other
    mixers and of Nemotron-H are checked when they are named, or a `model` or `mixer` that has them is.
    Without a model, each of `ops` is also checked with each of its switches on.
    A backend that cannot run here is skipped, unless it was asked for by name: then it fails.
    With `mode="train"`, the calls are those of a training step, and every gradient is checked too.
    With `mode="decode"`, they are those of a padded decode step, also with drafts and an FP8 KV cache. Without a model,
    that includes the recurrent kernels of every mixer. `mode="serve"` checks prefill and decode.
    A fused op of your own is checked when it is named. The result is a list that is false if any failed.
    """
    request = make_request(model or CPU_MODEL[0], dtype="bf16", device=device, timeout=timeout)
    modes = ("prefill", "decode") if (mode := check_mode_name(mode)) == "serve" else (mode,)
    asked = [find_op(op).name for op in ops]
    pairs = ((find_op(op).name, name) for op, names in (backends or {}).items() for name in kernel_names(names))
    named = [(op, find_in_family(op, name)[0].name) for op, name in pairs]
    card = local_device(request.device, progress)
    given: Options = {"tp": tp, "ep": ep, "dtype": dtype, "mixer": mixer}
    requests = {each: _requests(model, given | {"mode": each}, card) for each in modes}
    checks = _fused_checks(requests, [op for op in asked if JOIN in op], [pair for pair in named if JOIN in pair[0]])
    checks += [] if asked or named else [_built_in_fusions(own) for own in requests.values()]
    for each, own in requests.items():
        serves = _serves(each) if len(modes) > 1 else lambda op: True
        own_ops = [name for name in asked if any(serves(op) and op.answers_to(name) for op in OPS.values())]
        kinds = [(op, find_in_family(op, name)) for op, name in named if JOIN not in op]
        kinds = [(op, variants) for op, variants in kinds if any(serves(OPS[backend.op]) for backend in variants)]
        if own_ops or kinds or not (asked or named):
            checks.append(_plain_checks(own, own_ops, kinds, card, not model))
    found: dict[tuple[str, str], list[Verdict]] = {}
    for check in checks:
        verdicts, tasks = _planned(check, card, not model)
        with Pool(card.memory_bytes, request.timeout_s) as pool:
            for task, outcome in pool.run(tasks, progress):
                key = task.args[0], task.args[1]
                failed = isinstance(outcome, LayersimError)
                verdicts[key].append(Verdict(*key, "failed", reason=str(outcome)) if failed else outcome)
        for key, own_verdicts in verdicts.items():
            found.setdefault(key, []).extend(own_verdicts)
    return Verdicts(replace(_worst(each), on_cpu=card.is_cpu) for each in found.values())


def _serves(mode: str) -> Callable[[Op], bool]:
    """In a stream, each kind of step checks the names that it has a use for."""
    in_any_step = {call.op for call in plan_of(make_request(CPU_MODEL[0], mode="decode")).calls}
    return lambda op: op.decodes == (mode == "decode") or (op.name in in_any_step and not op.decodes)


def _requests(model: ModelSource | None, given: Options, card: Card) -> list[Request]:
    requests = [make_request(model, **given)] if model else _default_requests(card, given)
    if given["mode"] == "prefill" and any(isinstance(spec, MlaSpec) for spec in requests[0].config.blocks.values()):
        # MLA calls other ops for a short pass, and for a long one that follows a prefix.
        requests += [replace(requests[0], seqlens=(64,)), replace(requests[0], prefix=64)]
    return requests + (_decode_requests(model, requests, given, card) if given["mode"] == "decode" else [])


def _plain_checks(
    requests: list[Request], asked: list[str], kinds: list[tuple[str, tuple[Backend, ...]]], card: Card, any_model: bool
) -> Checks:
    """`kinds` has each op that was given a backend, with that backend of each of its variants."""
    wanted_ops = [*asked, *(op for op, _ in kinds)]
    calls = _with_wanted(
        [call for each in requests for call in _calls(each)], wanted_ops, any_model, card, requests[0].mode
    )
    used = _used_ops(calls, wanted_ops, requests[0].config.name)
    named = [backend for _, variants in kinds for backend in _called(variants, used)]
    chosen = [op for op in used if op.name in asked or op.family in asked] if asked or named else used
    every = [backend for op in chosen for backend in backends_for(op.name, with_plugins=True).values()]
    return Checks(mode_of(requests[0]), calls + (_with_switches(calls, asked) if any_model else []), every, named)


def _fused_checks(
    requests: Mapping[str, list[Request]], asked: list[str], named: list[tuple[str, str]]
) -> list[Checks]:
    """A fused op is checked in the steps that have a place for it, and is refused if none has."""
    if not (asked or named):
        return []
    plans = [plan for own in requests.values() for request in own for plan in _plans(request)]
    checks = {mode: Checks(mode_of(own[0]), [], [], []) for mode, own in requests.items()}
    for key, name in (*((key, "") for key in asked), *named):
        if OPS[key].communicates:
            raise CannotFuse(key, NEEDS_RANKS)
        for plan in named_fusions(plans, {key: name or "torch"}):
            check = checks[plan.mode.name]
            check.calls.extend(plan.block_calls)
            for op in plan.precision.fusions:
                check.every.extend([] if name else backends_for(op, with_plugins=True).values())
                check.named.extend([find_backend(op, name)] if name else [])
    return [check for check in checks.values() if check.every or check.named]


def _built_in_fusions(requests: list[Request]) -> Checks:
    """The libraries' fused kernels that these steps have a place for."""
    checks = Checks(mode_of(requests[0]), [], [], [])
    for plan in (plan for request in requests for plan in _plans(request)):
        called = {call.op for call in plan.calls}
        for backend in fused_backends():
            if JOIN in backend.op and called.issuperset(backend.op.split(JOIN)):
                with suppress(CannotFuse):
                    checks.calls.extend(call for call, _ in fused_calls(plan, backend.op)[1])
                    checks.every.append(backend)
    return checks


def _decode_requests(model: ModelSource | None, plain: list[Request], given: Options, card: Card) -> list[Request]:
    """The same steps with drafts and with an FP8 KV cache. Without a model, also steps of the other mixers."""
    first = plain[0]
    found = [replace(first, kv_dtype="fp8")]
    found += [replace(first, drafts=Drafts(CHECKED_DRAFTS))] if getattr(first.config, "mtp", False) else []
    if not (model or given["mixer"]):
        host = CPU_MODEL[0] if card.is_cpu else MIXER_HOST
        found += [make_request(host, mixer=mixer, mode="decode") for mixer in ("kda", "ssd")]
        found += [] if card.is_cpu else [make_request(name, tp=tp, mode="decode") for name, tp in BF16_STATE_MODELS]
    return [replace(each, seqlens=(1,)) for each in found]


def _default_requests(card: Card, given: Options) -> list[Request]:
    (name, tp), dtype = CPU_MODEL if card.is_cpu else GPU_MODEL, given["dtype"]
    split: Options = given | {"tp": tp if given["tp"] is None else given["tp"]}
    every_kind = given["mode"] == "prefill" and not card.is_cpu
    trained = TRAINED_DTYPES if given["mode"] == "train" and not card.is_cpu else ["bf16"]
    dtypes = [dtype] if dtype else DTYPES if every_kind else trained
    if given["mixer"] and not dtype:  # the model of mxfp4 has no mixer to replace
        dtypes = [each for each in dtypes if each != "mxfp4"]
    requests = [make_request(model, **(split | {"dtype": each})) for each in dtypes for model in _models_in(each, name)]
    if given["mixer"] or card.is_cpu or given["mode"] == "decode" or dtype in FOUR_BIT:
        return requests
    if not every_kind:
        return requests + [make_request(robot, mode="train", batch=2, freeze="none") for robot in GPU_ROBOTS]
    robots = [make_request(robot, dtype=dtype or each) for robot in GPU_ROBOTS for each in ROBOT_DTYPES]
    return requests + robots + [make_request(robot, dtype=dtype or "bf16", batch=2) for robot in GPU_ROBOTS]


def _models_in(dtype: str, name: str) -> list[ModelSource]:
    """The default model as each kind of checkpoint in this dtype has it, so that all of the format's kernels run."""
    config = load_model(name)
    if dtype == "int4":
        # The largest group takes Machete and the smallest takes Marlin. The CPU's model is too narrow for 128.
        groups = (64 if name == CPU_MODEL[0] else 128), 32
        kinds = (QuantizationSpec(group=group, zeros=zeros) for group in groups for zeros in (False, True))
        return [config.model_copy(update={"dtype": dtype, "quantization": kind}) for kind in kinds]
    if dtype == "mxfp4":
        if name != CPU_MODEL[0]:
            return [MXFP4_MODEL]
        sizes = config.blocks["moe"].model_dump(include={"experts", "top_k", "width"})
        return [config.model_copy(update={"blocks": {**config.blocks, "moe": ClampedMoeSpec(**sizes)}})]
    return [config]


def _with_wanted(calls: list[Call], wanted_ops: list[str], any_model: bool, card: Card, mode: str) -> list[Call]:
    """Adds calls of the ops that were named and that the models lack."""
    missing = set(wanted_ops) - {name for call in calls for name in (call.op, OPS[call.op].family)}
    if any_model and missing:
        calls = calls + [call for call in _mixer_calls(card, mode) if call.op in missing]
    return calls


def _with_switches(calls: list[Call], op_names: list[str]) -> list[Call]:
    """The first call of each of these ops, once with each of the op's switches turned on."""
    found = []
    for op in (OPS[name] for name in op_names):
        for call in [call for call in calls if call.op == op.name][:1]:
            for switch in (name for name, default in op.options.items() if default is False):
                dims = op.sized(call.shape.tokens, **op.sizes(call.shape) | {switch: 1}).dims
                found.append(replace(call, shape=replace(call.shape, dims=dims)))
    return found


def _with_first_options(op: Op, calls: list[Call]) -> list[Call]:
    """A user's kernel need not support an option unless the model that was named sets it."""
    own = [call for call in calls if call.op == op.name]
    return [call for call in own if op.options_set(call.shape) == op.options_set(own[0].shape)]


def _used_ops(calls: list[Call], wanted_ops: list[str], model_name: str) -> list[Op]:
    used = [op for op in OPS.values() if any(call.op == op.name for call in calls)]
    for wanted in wanted_ops:
        if not any(wanted in (each.name, each.family) for each in used):
            families = listing(dict.fromkeys(each.family for each in used), "and")
            raise LayersimError(f"{model_name} has no {wanted} op; it has {families}")
    return used


def _called(variants: tuple[Backend, ...], used: list[Op]) -> list[Backend]:
    """`variants` are the backends that one `--backend OP=NAME` stands for."""
    if found := [backend for backend in variants if OPS[backend.op] in used]:
        return found
    raise for_other_variants(variants, [op for op in used if op.family == OPS[variants[0].op].family])


def _planned(checks: Checks, card: Card, any_model: bool) -> tuple[dict[tuple[str, str], list[Verdict]], list[Task]]:
    """Returns the verdicts of the backends that cannot run, and the others' tasks with the slow ones first."""
    verdicts: dict[tuple[str, str], list[Verdict]] = {}
    tasks: list[Task] = []
    mode, calls, every, named = checks
    obstacle = mode.obstacle(lambda backend: backend.why_not_card(card) or not_installed(backend))
    for key, backend in {(b.op, b.name): b for b in (*every, *named)}.items():
        own = (
            _with_first_options(OPS[backend.op], calls)
            if (any_model or mode.graphed) and plugins.is_plugin(backend)
            else calls
        )
        shapes, reason = trials(backend, own, mode)
        if reason := obstacle(backend) or reason:
            verdicts[key] = [Verdict(*key, "failed" if backend in named else "skipped", reason=reason)]
        else:
            verdicts[key] = []
            tasks += _tasks(backend, shapes, card, MEASURING[mode.name])
    return verdicts, sorted(tasks, key=lambda task: not OPS[task.args[0]].slow_to_check)


def _tasks(backend: Backend, shapes: list[Shape], card: Card, measuring: Measuring) -> Iterator[Task]:
    """Yields a task for each dtype."""
    # Backends that compile in seconds share a worker, and so its import of their library.
    alone = OPS[backend.op].slow_to_check or backend.library.name == "compile"
    family = (backend.op, backend.name) if alone else backend.library.name
    op = OPS[backend.op]
    for kind in dict.fromkeys(map(op.dtype, shapes)):
        alike = [shape for shape in shapes if op.dtype(shape) == kind]
        gpu_bytes = measuring.check_bytes(FP32_COPIES * (1 + op.fp8_math) * round(max(map(op.bytes, alike))))
        yield Task(measuring.check, (op.name, backend.name, alike, card), gpu_bytes, family, forget_tuning=True)


def with_ungated_experts(model: str) -> ModelSource:
    """The model with squared-ReLU experts of the same sizes in place of its gated ones."""
    config = load_model(model)
    ungated = {
        name: Relu2MoeSpec(**block.model_dump(exclude={"type"}))
        for name, block in config.blocks.items()
        if isinstance(block, MoeSpec)
    }
    return config.model_copy(update={"blocks": {**config.blocks, **ungated}})


def _mixer_calls(card: Card, mode: str) -> list[Call]:
    """Calls of the ops that the default models lack. The squared-ReLU experts take the default model's sizes."""
    name, tp = CPU_MODEL if card.is_cpu else GPU_MODEL
    requests = [make_request(with_ungated_experts(name), tp=tp, mode=mode)]
    host = name if card.is_cpu else MIXER_HOST
    requests += [
        make_request(host, mixer=mixer, mode=mode)
        for mixer in ("kda", "comba", "dplr")[: 1 if mode == "decode" else None]
    ]
    requests += [make_request(model, tp=ranks, mode=mode) for model, ranks in MIXER_MODELS]
    return [call for request in requests for call in _calls(request)]


def _worst(verdicts: list[Verdict]) -> Verdict:
    """Merges the verdicts of a backend's dtypes."""
    if reasons := [verdict.reason for verdict in verdicts if verdict.status == "failed"]:
        return Verdict(verdicts[0].op, verdicts[0].backend, "failed", reason="\n".join(dict.fromkeys(reasons)))
    return max(verdicts, key=lambda verdict: verdict.error or 0)


def _plans(request: Request) -> list[Plan]:
    """With merged and with separate projections, if the mode has both."""
    return [
        plan_of(request, mode) for mode in dict.fromkeys(map(mode_of(request).with_separate_projections, (False, True)))
    ]


def _calls(request: Request) -> tuple[Call, ...]:
    """The calls with merged and with separate projections, and both with the fused ops and with their parts."""
    return tuple(call for plan in _plans(request) for call in (*plan.swappable_calls.values(), *unfused_calls(plan)))
