"""Autotuning at fixed lengths, so that a backend's time does not depend on which length ran first.

Triton's autotuner and Inductor both keep the tiles that won at a kernel's first launch, across runs too.
"""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from layersim.ops import OPS
from layersim.ops.base import Sampler
from layersim.spec.calls import Shape

T = TypeVar("T")
Lengths = tuple[int, ...]
"""The tokens of each sequence of a call."""
TUNING_TOKENS = 8192


def needing_gradients(args: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the arguments that a backward pass would reach."""
    if not torch.is_grad_enabled():
        return ()
    return tuple(at for at, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad)


def run_both_passes(run: Callable[..., Any], args: Sequence[Any], positions: Sequence[int]) -> None:
    """Runs a call, and its backward pass if any of `args` at `positions` are to get gradients."""
    leaves = [args[at].requires_grad_() for at in positions]
    # These hooks hide the call from a checkpoint or a memory meter that is open around it.
    with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        result = run(*args)
    results = result if isinstance(result, tuple | list) else (result,)
    if outs := [out for out in results if isinstance(out, Tensor) and out.grad_fn is not None]:
        torch.autograd.grad(outs, leaves, [torch.ones_like(out) for out in outs], allow_unused=True)


def tuned_at(
    op: str, tokens: int = TUNING_TOKENS, then: Callable[[Shape], list[Lengths]] = lambda shape: []
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Before the first call at each set of sizes, runs the op on one sequence of `tokens`, with its backward pass.

    Some kernels are tuned anew for each range of lengths, or run only for some. For those, `then` gives further
    calls, which must be the same for all the shapes that share such a kernel's tiles.
    """

    def decorate(run: Callable[..., T]) -> Callable[..., T]:
        @cache
        def tune(
            dims: tuple[tuple[str, int], ...],
            lengths: Lengths,
            device: torch.device,
            dtype: torch.dtype,
            positions: tuple[int, ...],
        ) -> None:
            run_both_passes(run, OPS[op].sample(Shape(dims, sum(lengths), lengths), Sampler(device, dtype)), positions)

        @wraps(run)
        def tuned(*args: Any) -> T:
            shape, positions = OPS[op].shape(*args), needing_gradients(args)
            for lengths in ((tokens,), *then(shape)):
                tune(shape.dims, lengths, args[0].device, args[0].dtype, positions)
            return run(*args)

        return tuned

    return decorate
