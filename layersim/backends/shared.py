"""Steps that several libraries' adapters need in the same form."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from layersim.ops.batch import Batch
from layersim.ops.rotary import split_gate
from layersim.spec.errors import LayersimError

NormFunction = Callable[[Tensor, Tensor | None, Tensor, float, bool], tuple[Tensor, Tensor]]
Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_FP32_TABLES = WeakTensorKeyDictionary()


def norm_then_rotate(norm: NormFunction, rotate: Rotate, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `rotary` op from a library's separate norm and rotation. `rotate` takes q, k, positions and table."""
    q_gate, k, positions, table, q_weight, k_weight, eps, zero_centered = args
    q, gate = split_gate(q_gate, k.shape[2])

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x if gate is None else x.contiguous()
        return norm(x.contiguous().flatten(0, 1), None, weight, eps, zero_centered)[0].view(x.shape)

    return *rotate(normed(q, q_weight), normed(k, k_weight), positions, table), gate


def fp32_table(table: Tensor) -> Tensor:
    """An engine would keep its rotary table in fp32 from the start, so the cast is not part of a call."""
    if table not in _FP32_TABLES:
        _FP32_TABLES[table] = table.to(torch.float32, copy=True)
    return _FP32_TABLES[table]


@cache
def expert_map(first: int, held: int, experts: int, device: torch.device) -> Tensor | None:
    """Each expert's place on this rank, or -1. None if the rank holds them all."""
    if held == experts:
        return None
    places = torch.full((experts,), -1, dtype=torch.int32)
    places[first : first + held] = torch.arange(held)
    return places.to(device)


def packed_scan(
    scan: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor, state: Tensor, batch: Batch, **options: Any
) -> tuple[Tensor, Tensor]:
    """Calls a scan that follows fla's conventions."""
    out, state = scan(
        *batched(*inputs), initial_state=state, output_final_state=True, cu_seqlens=batch.cu_seqlens, **options
    )
    # The backward pass of indexing would fill and copy, and that of `squeeze` is a view.
    return out.squeeze(0), state


def batched(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor[None] for tensor in tensors)


def refuse_gradients(reason: str, *args: Any) -> None:
    """Raises if a backward pass may follow a call with these arguments."""
    if torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise LayersimError(reason)
