"""Runs and checks one op's backward pass, by autograd through the backend. Runs in a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from layersim.backends import find_backend
from layersim.measure.device import torch_device
from layersim.measure.tensors import Arguments, tensors_in
from layersim.measure.workers.faults import WorkerFault
from layersim.measure.workers.status import announce
from layersim.ops import OPS, Op
from layersim.ops.base import Sampler
from layersim.spec.calls import Shape
from layersim.spec.cards import Card

TOLERANCE = 0.05
"""The error allowed, relative to a gradient's norm. A gate's is a long sum of bf16 terms that nearly cancel."""
NO_GRADIENT = (
    "it gives no gradient{}, so only its forward pass can be timed; to train with a kernel of your own, wrap it in a "
    "torch.autograd.Function whose backward returns every gradient (see docs/guides/kernel-author.md)"
)


def differentiable(op: Op, args: Arguments) -> list[int]:
    """The positions of the arguments that get a gradient. Caches, tables and 8-bit floats get none."""
    return [
        position for position, arg in enumerate(args) if _is_wide_float(arg) and position not in op.updates + op.tables
    ]


def _is_wide_float(arg: Any) -> bool:
    return isinstance(arg, Tensor) and arg.is_floating_point() and arg.element_size() > 1


def as_leaves(args: Arguments, positions: Sequence[int]) -> Arguments:
    return tuple(arg.detach().requires_grad_() if at in positions else arg for at, arg in enumerate(args))


def forward(run: Callable[..., Any], args: Arguments) -> dict[int, Tensor]:
    """Returns the differentiable results by position. An argument that is returned unchanged is not among them."""
    with torch.enable_grad():
        result = run(*args)
    return {position: out for position, out in tensors_in(result).items() if out.grad_fn is not None}


def backward(outs: dict[int, Tensor], leaves: list[Tensor], incoming: dict[int, Tensor]) -> Sequence[Tensor | None]:
    if not outs:
        raise WorkerFault(NO_GRADIENT.format(""))
    return torch.autograd.grad(list(outs.values()), leaves, [incoming[at] for at in outs], allow_unused=True)


def incoming_gradients(outs: dict[int, Tensor], make: Sampler) -> dict[int, Tensor]:
    return {position: make.normal(out.numel()).view(out.shape).to(out.dtype) for position, out in outs.items()}


def check_gradients(
    op_name: str,
    name: str,
    shape: Shape,
    card: Card,
    run: Callable[..., Any] | None = None,
    redraw: Callable[[Arguments], Arguments] | None = None,
) -> float:
    """Returns the largest relative error against the reference's gradients in fp32, or raises."""
    op, device = OPS[op_name], torch_device(card)
    announce(f"checking the gradients of {op_name} backend {name} at {shape}")

    def gradients(run: Callable[..., Any], wide: bool) -> tuple[set[int], dict[int, Tensor | None]]:
        args = op.sample(shape, Sampler(device, torch.bfloat16))
        args = redraw(args) if redraw else args
        positions = differentiable(op, args)
        args = as_leaves(tuple(arg.float() if wide and _is_wide_float(arg) else arg for arg in args), positions)
        outs = forward(run, args)
        incoming = incoming_gradients(outs, Sampler(device, torch.bfloat16, seed=1))
        return set(outs), dict(zip(positions, backward(outs, [args[at] for at in positions], incoming), strict=True))

    reached, ours = gradients(run or find_backend(op_name, name).run, wide=False)
    needed, expected = gradients(op.reference, wide=True)
    if needed - reached:
        raise WorkerFault(NO_GRADIENT.format(f" through result {min(needed - reached)}"))
    worst = 0.0
    for position, right in expected.items():
        if right is None:
            continue
        if (found := ours[position]) is None:
            raise WorkerFault(NO_GRADIENT.format(f" for argument {position}"))
        error = float((found.float() - right).norm() / right.norm().clamp_min(1e-30))
        if not error <= TOLERANCE:
            raise WorkerFault(
                f"the gradient of argument {position} is off by {error:.2%}, where {TOLERANCE:.0%} passes, at {shape}"
            )
        worst = max(worst, error)
    return worst
