"""Checks a backend against its op's reference, computed in fp32 from the same inputs. Runs in a worker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from layersim.backends import Backend, find_backend
from layersim.backends.plugins import WrongArguments
from layersim.measure.device import synchronize, torch_device
from layersim.measure.profiling import record, require_kernels, until_complete
from layersim.measure.tensors import Arguments, tensors_in
from layersim.measure.workers.status import announce
from layersim.ops import OPS, Op
from layersim.ops.base import Sampler
from layersim.ops.decode.base import DecodeOp
from layersim.ops.fp8.quantize import E4M3
from layersim.ops.fusion import Chain
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.results.verdict import Verdict
from layersim.trace.attribute import attribute
from layersim.trace.labels import op_label, step_label

RAGGED = (1, 63, 64, 65, 1026)
PREFIXES = (130, 0, 1, 17, 200)
LONG = 4100
"""One long sequence takes other kernels: flashinfer and flash_qla split it over the GPU."""
ROW_SLACK = 4
"""One token or state may be off by this many times the op's tolerance. The total alone would hide a fault there."""


def trial_shapes(op: Op, like: Shape) -> list[Shape]:
    """Shapes with `like`'s fixed sizes and lengths around the kernels' tile edges, with and without a prefix."""
    workloads: list[tuple[tuple[int, ...], tuple[int, ...]]] = [(RAGGED, (0,) * len(RAGGED))]
    if op.sequential:
        workloads += [(RAGGED, PREFIXES), ((LONG,), (0,)), ((LONG,), (300,))]
    elif "moe" in op.families:  # experts take larger tiles when each has more rows
        workloads.append(((LONG,), (0,)))
    return [replace(like, tokens=sum(lengths), lengths=lengths, prefixes=prefixes) for lengths, prefixes in workloads]


def decode_trial_shapes(op: Op, like: Shape) -> list[Shape]:
    """One sequence, and batches with padding whose contexts lie around the edges of pages and tiles."""
    width, shapes = 1 + like.get("drafts", 0), []
    for contexts, padding in (((LONG,), 0), ((*RAGGED[:4], LONG), 3), ((0, 14, 15, 16, 127, 128, 1026) * 5, 5)):
        lengths = (width,) * (len(contexts) + (0 if isinstance(op, DecodeOp) else padding))
        prefixes = (*contexts, *[0] * padding)[: len(lengths)]
        shapes.append(replace(like, tokens=(len(contexts) + padding) * width, lengths=lengths, prefixes=prefixes))
    return shapes


def check(op_name: str, name: str, shapes: list[Shape], card: Card, run: Callable[..., Any] | None = None) -> Verdict:
    """`run` takes the place of the backend's own function."""
    backend, op, device = find_backend(op_name, name), OPS[op_name], torch_device(card)
    backend, worst = replace(backend, run=run or backend.run), 0.0
    for shape in shapes:
        announce(f"checking {op_name} backend {name} at {shape}")
        args, untouched = (op.sample(shape, Sampler(device, torch.bfloat16)) for _ in range(2))
        try:
            result = backend.run(*args)
        except WrongArguments as wrong:
            raise WrongArguments(f"{wrong}{_contract(op)}") from None
        synchronize(device)
        fault = _wrong_form(result, op.outputs(*untouched)) or _overwritten(op, args, untouched)
        if not fault:
            wide = tuple(
                arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in untouched
            )
            pairs = zip(op.comparable(args, result), op.comparable(wide, op.reference(*wide)), strict=True)
            for position, (ours, expected) in enumerate(pairs):
                if ours is None or expected is None:
                    continue
                error, row_error, row = _errors(ours, expected)
                if not (error <= op.allowed_error(shape) and row_error <= ROW_SLACK * op.allowed_error(shape)):
                    fault = f"result {position} is off by {error:.2%}, and by {row_error:.2%} in row {row}"
                    break
                worst = max(worst, error)
        if fault:
            return Verdict(op_name, name, "failed", reason=f"{fault}, at {shape}{_contract(op)}")
    if backend.kernels and not card.is_cpu:
        _require_own_kernels(backend, args, device)
    return Verdict(op_name, name, "passed", error=worst)


def _contract(op: Op) -> str:
    """A fused op has no source file in which its signature could be read."""
    return (
        f"; the contract is {op.call_form}, which returns what {op.parts[-1].name} does"
        if isinstance(op, Chain)
        else ""
    )


def _wrong_form(result: Any, expected: Any) -> str | None:
    def form(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({', '.join(map(form, value))})"
        if isinstance(value, Tensor):
            return f"{value.device.type} {str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return type(value).__name__

    return None if form(result) == form(expected) else f"it returned {form(result)}, not {form(expected)}"


def _overwritten(op: Op, args: Arguments, untouched: Arguments) -> str | None:
    def comparable(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor

    for position, arg in tensors_in(args).items():
        if position not in op.updates + op.consumes and not comparable(arg).equal(comparable(untouched[position])):
            return f"it overwrote argument {position}"
    return None


def _errors(ours: Tensor, expected: Tensor) -> tuple[float, float, int]:
    """The relative error of the whole, that of the worst row, and that row. NaN passes no comparison."""
    expected = expected.float()
    misses, sizes = ((ours.detach().float() - expected).flatten(1).norm(dim=1), expected.flatten(1).norm(dim=1))
    whole = sizes.norm().clamp_min(1e-30)
    row_error, row = (misses / sizes.clamp_min(whole / len(sizes) ** 0.5)).max(dim=0)
    return float(misses.norm() / whole), float(row_error), int(row)


def _require_own_kernels(backend: Backend, args: Arguments, device: torch.device) -> None:
    def work() -> None:
        with record_function(step_label("check")), record_function(op_label("check", backend.op)):
            backend.run(*args)

    (step,) = until_complete(lambda: attribute(record(device, lambda: backend.run(*args), work), "cuda"))
    require_kernels(backend, (event.name for event in step.spans[0].events))
