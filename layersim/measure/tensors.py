"""Copies and checks the tensors among an op's arguments and results."""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from layersim.measure.workers.faults import WorkerFault
from layersim.ops import Op
from layersim.ops.fp8.quantize import E4M3

Arguments = tuple[Any, ...]


def tensors_in(values: Any) -> dict[int, Tensor]:
    """The tensors among an op's arguments or results, by position. A single result needs no tuple around it."""
    items = values if isinstance(values, tuple | list) else (values,)
    return {position: item for position, item in enumerate(items) if isinstance(item, Tensor)}


def copy_arguments(args: Arguments, positions: Container[int]) -> Arguments:
    return tuple(
        arg.new_empty_strided(arg.shape, arg.stride()).copy_(arg) if position in positions else arg
        for position, arg in enumerate(args)
    )


def copy_activations(op: Op, args: Arguments) -> Arguments:
    """Even those that the op only reads are copied, because that leaves them in the L2 cache as their producer did."""
    activations = {at for at, arg in tensors_in(args).items() if not isinstance(arg, nn.Parameter)}
    return copy_arguments(args, activations - set(op.tables))


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor.bfloat16() if tensor.dtype == E4M3 else tensor).detach().sum().isfinite())


def require_finite(results: Any, subject: str, kind: str = "values") -> None:
    if not all(map(is_finite, tensors_in(results).values())):
        raise WorkerFault(f"{subject} gave {kind} that are not finite, so its time would mean nothing")
