"""Steps that several libraries' adapters need in the same form."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from layersim.ops import OPS
from layersim.ops.base import Sampler
from layersim.ops.batch import Batch
from layersim.ops.rotary import split_gate
from layersim.spec.calls import Shape

T = TypeVar("T")
NormFunction = Callable[[Tensor, Tensor | None, Tensor, float, bool], tuple[Tensor, Tensor]]
Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def norm_then_rotate(norm: NormFunction, rotate: Rotate, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `rotary` op from a library's separate norm and rotation. `rotate` takes q, k, positions and table."""
    q_gate, k, positions, table, q_weight, k_weight, eps, zero_centered = args
    q, gate = split_gate(q_gate, k.shape[2])

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x if gate is None else x.contiguous()
        return norm(x.contiguous().flatten(0, 1), None, weight, eps, zero_centered)[0].view(x.shape)

    return *rotate(normed(q, q_weight), normed(k, k_weight), positions, table), gate


def unbatched(result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Drops the batch axis of 1 from the output of a scan that follows fla's conventions."""
    out, state = result
    return out[0], state


def packed_scan(
    scan: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor, state: Tensor, batch: Batch, **options: Any
) -> tuple[Tensor, Tensor]:
    """Calls a scan that follows fla's conventions. The backward pass of `unbatched` would fill and copy."""
    out, state = scan(
        *batched(*inputs), initial_state=state, output_final_state=True, cu_seqlens=batch.cu_seqlens, **options
    )
    return out.squeeze(0), state


def batched(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor[None] for tensor in tensors)


def tuned_at(op: str, tokens: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """For kernels whose autotuner keeps the tiles of the first length that it sees, across runs too.

    The first call at each set of sizes is preceded by one of `tokens` tokens, so times do not depend on order.
    """

    def decorate(run: Callable[..., T]) -> Callable[..., T]:
        @cache
        def tune(dims: tuple[tuple[str, int], ...], device: torch.device, dtype: torch.dtype) -> None:
            run(*OPS[op].sample(Shape(dims, tokens), Sampler(device, dtype)))

        @wraps(run)
        def tuned(*args: Any) -> T:
            tune(OPS[op].shape(*args).dims, args[0].device, args[0].dtype)
            return run(*args)

        return tuned

    return decorate
