"""Our kernels that serve only a training step. Those of `norm`, `swiglu` and `gated_norm` are in glue.py."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import Limit, at_most, multiple_of, offsets_fit, one_of
from layersim.backends.triton.library import LIBRARY, unverified
from layersim.kernels.launch import WIDEST_ROW
from layersim.ops.batch import Batch
from layersim.ops.optimizer import BETA1, BETA2, EPS, WEIGHT_DECAY, Tensors

TRAINS: dict[str, Any] = {"name": "triton_train", "trains": True, "infers": False}
EXPERTS: dict[str, Any] = {
    "limits": (
        multiple_of("moe.hidden", 64),
        multiple_of("moe.width", 64),
        at_most("moe.hidden", WIDEST_ROW),
        at_most("moe.held", 1023),
        offsets_fit(lambda shape: shape["moe.top_k"]),
    ),
    "generations": (9,),
    "sensitive": True,
}


@unverified("moe+moe_sum", "layersim_experts_activate", **EXPERTS, **TRAINS)
def experts_and_sum(*args: Any) -> Tensor:
    from layersim.kernels.backward.experts import summed_experts

    x, gate_up, down, weights, ids, first, _, shared, shared_gate = args
    return summed_experts(x, gate_up, down, weights, ids, first, shared, shared_gate)


@unverified("moe+moe_add", "layersim_experts_activate", **EXPERTS, **TRAINS)
def experts_and_add(*args: Any) -> Tensor:
    from layersim.kernels.backward.experts import summed_experts

    x, gate_up, down, weights, ids, first, _, shared = args
    return summed_experts(x, gate_up, down, weights, ids, first, shared, None)


@unverified("route", "layersim_top_experts", limits=(at_most("experts", 1024), at_most("top_k", 32)), **TRAINS)
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    from layersim.kernels.backward.route import route

    return route(logits, top_k, renormalize)


def _conv_limits(prefix: str) -> tuple[Limit, ...]:
    return (
        lambda shape: None if shape.get(f"{prefix}no_cache", 0) else "it keeps no cache, so it serves only training",
        one_of(f"{prefix}width", 2, 3, 4),
    )


def _runs(batch: Batch) -> Any:
    from layersim.kernels.backward.conv import Runs

    return batch.memo(Runs, lambda: Runs.of(batch.lengths, batch.device))


@unverified("conv", "layersim_train_conv", limits=_conv_limits(""), options=("bias", "no_cache"), **TRAINS)
def conv(x: Tensor, weight: Tensor, cache: None, batch: Batch, bias: Tensor | None = None) -> Tensor:
    from layersim.kernels.backward.conv import conv

    return conv(x, weight, bias, _runs(batch))


@unverified(
    "conv+gdn_inputs",
    "layersim_train_conv",
    limits=(*_conv_limits("conv."), one_of("gdn_inputs.key_dim", 32, 64, 128, 256)),
    options=("conv.bias", "conv.no_cache"),
    **TRAINS,
)
def conv_gdn_inputs(
    x: Tensor,
    weight: Tensor,
    cache: None,
    batch: Batch,
    ba: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    key_heads: int,
    key_dim: int,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    from layersim.kernels.backward.conv import conv_heads
    from layersim.kernels.backward.gates import Gates

    qkv = zip(
        conv_heads(x, weight, bias, _runs(batch), key_heads, key_dim), (key_heads, key_heads, len(a_log)), strict=True
    )
    return *(part.unflatten(1, (heads, -1)) for part, heads in qkv), *Gates.apply(ba, a_log, dt_bias)


@LIBRARY.backend("optimizer", "layersim_adamw", trains=True)
def optimizer(
    weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, masters: Tensors, step: Tensor, rate: float
) -> None:
    from layersim.kernels.backward.adamw import adamw

    groups = zip(weights, gradients, means, squares, *[masters] * bool(masters), strict=True)
    adamw(list(groups), step.add_(1), (rate, BETA1, BETA2, EPS, WEIGHT_DECAY))
