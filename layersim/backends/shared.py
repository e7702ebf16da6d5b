"""Steps that several libraries' adapters need in the same form."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from layersim.ops.rotary import split_gate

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


def batched(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor[None] for tensor in tensors)
