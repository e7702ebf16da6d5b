"""Turns `bench`'s options into a scenario that sets one op's backends side by side."""

from collections.abc import Iterable, Mapping
from typing import Any

from layersim.backends import backends_for, find_backend
from layersim.ops import Op, find_op
from layersim.planning.modes import plan_of
from layersim.spec.calls import Shape
from layersim.spec.errors import LayersimError, listing
from layersim.spec.request.kernels import Kernel, kernel_names
from layersim.spec.request.options import ModelSource, check_prefix, make_request
from layersim.spec.scenarios.scenario import Entry, Scenario
from layersim.spec.scenarios.settings import OP_KEYS, Settings, cleaned, group_of, lengths_of, text_of
from layersim.step.fusions import unfused_calls
from layersim.step.named_calls import calls_in, require_calls


def bench_scenario(
    op_name: str,
    backends: Kernel | Iterable[Kernel],
    model: ModelSource | None,
    model_options: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Scenario:
    """`settings` are those of a scenario's point, except that their lengths include the prefix, as `simulate`'s do.

    None in either mapping means the default.
    """
    op = find_op(op_name)
    common = cleaned({"op": op.name, **{key: value for key, value in settings.items() if value is not None}}, OP_KEYS)
    options = {key: value for key, value in model_options.items() if value is not None and value is not False}
    if options and model is None:
        raise LayersimError(f"--{next(iter(options))} says how to take the sizes from a model; add --model")
    prefix = 0 if op.decodes else common.get("prefix", 0)  # a decode op's point refuses one
    shapes: tuple[Entry, ...]
    if model is None:
        sizes = [f"{name}={size}" for name, size in group_of(common, "dims").items()]
        lengths = _new_lengths(lengths_of(common), prefix)
        work = f"sequences={len(lengths)} context={max(lengths)}" if op.decodes else f"tokens={sum(lengths)}"
        label = " ".join([work, *[f"prefix={prefix}"] * bool(prefix), *sizes])
        shapes = (Entry(label, {"seqlens": list(lengths)} if prefix else {}),)
    else:
        shapes = _model_shapes(op, model, options | {"prefix": prefix}, common)
    if model is not None or prefix:  # the entries list every length
        common = {key: value for key, value in common.items() if key not in ("batch", "split")}
    names = dict.fromkeys(find_backend(op.name, name).name for name in kernel_names(backends)) or [
        name for name, backend in backends_for(op.name, True).items() if not backend.imitates
    ]
    entries = tuple(Entry(name, {"backend": name}) for name in names)
    how = [text_of(common.get("pass", "forward")), "CUDA graphs" if common.get("graphs") else "no CUDA graphs"]
    return Scenario(op.name, "op", common, {"shape": shapes, "backend": entries}, description=", ".join(how))


def _new_lengths(seqlens: tuple[int, ...], prefix: int) -> tuple[int, ...]:
    check_prefix(prefix, min(seqlens))
    return tuple(length - prefix for length in seqlens)


def _model_shapes(op: Op, model: ModelSource, options: dict[str, Any], common: Settings) -> tuple[Entry, ...]:
    """Each shape at which the model calls the op, with the sizes that were given in place of the model's."""
    if {"seqlens", "split"} & set(common):
        options = options | {"seqlens": lengths_of(common)}
    elif "batch" in common:
        options = options | {"batch": common["batch"]}
    request = make_request(model, **options, **(_decode_options(op, common) if op.decodes else {}))
    plan = plan_of(request)
    calls = plan.calls
    if len(op.parts) > 1:
        require_calls([plan], [op.name], exact=True)
        calls = tuple(call for call, _ in calls_in(plan, op.name, exact=True))
    elif all(call.op != op.name for call in calls):
        # In FP8, an op such as `swiglu` runs by itself only if its backend cannot quantise the result.
        calls += unfused_calls(plan)
    blocks: dict[Shape, dict[str, None]] = {}
    # The drafter's later passes have one token for each sequence, whatever the number of drafts.
    drafts = request.drafts.count if "drafts" in op.options else 0
    for call in (call for call in calls if call.op == op.name and call.shape.get("drafts", 0) == drafts):
        dims = tuple((dict(call.shape.dims) | group_of(common, "dims")).items())
        shape = Shape(dims, call.shape.tokens, call.shape.lengths, call.shape.prefixes)
        blocks.setdefault(shape, {})[call.block] = None
    if not blocks:
        used = listing(dict.fromkeys(call.op for call in calls), "and")
        raise LayersimError(f"{request.config.name} has no {op.name} op; it has {used}")

    def entry(shape: Shape) -> Entry:
        work = (_decode_work if op.decodes else _prefill_work)(op, shape, _new_lengths(request.seqlens, request.prefix))
        return Entry(f"{'/'.join(blocks[shape])}: {shape}", work | {f"dims.{name}": size for name, size in shape.dims})

    return tuple(map(entry, blocks))


def _prefill_work(op: Op, shape: Shape, seqlens: tuple[int, ...]) -> Settings:
    lengths = shape.lengths or (seqlens if op.sequential else (shape.tokens,))
    return {"seqlens": list(lengths)} | ({"prefix": max(shape.prefixes)} if any(shape.prefixes) else {})


def _decode_work(op: Op, shape: Shape, contexts: tuple[int, ...]) -> Settings:
    """An op that does not follow the sequences, such as the sampler, takes each of its rows for one."""
    return {"seqlens": list(contexts) if op.sequential else [1] * shape.tokens}


def _decode_options(op: Op, common: Settings) -> dict[str, Any]:
    """Only a step with drafts calls `join`."""
    return {"mode": "decode", "draft": common.get("dims.drafts", int(op.name == "join"))}
