"""Our kernels that serve only a training step. Those of `norm`, `swiglu` and `gated_norm` are in glue.py."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import at_most, one_of
from layersim.backends.triton.library import HOPPER, LIBRARY, ROUTE_LIMITS, of_part, sorted_expert_limits
from layersim.kernels.launch import WIDEST_ROW
from layersim.ops.batch import Batch
from layersim.ops.optimizer import BETA1, BETA2, EPS, WEIGHT_DECAY, Tensors
from layersim.spec.calls import Shape

TRAINS: dict[str, Any] = {"name": "triton_train", "trains": True, "infers": False}
EXPERT_LIMITS = (of_part("moe", *sorted_expert_limits(64), at_most("hidden", WIDEST_ROW)),)


@LIBRARY.backend(
    "moe+moe_add", "layersim_experts_activate", limits=EXPERT_LIMITS, generations=HOPPER, sensitive=True, **TRAINS
)
@LIBRARY.backend(
    "moe+moe_sum", "layersim_experts_activate", limits=EXPERT_LIMITS, generations=HOPPER, sensitive=True, **TRAINS
)
def summed_experts(*args: Any) -> Tensor:
    from layersim.kernels.backward.experts import summed_experts

    return summed_experts(*args)


@LIBRARY.backend("route", "layersim_top_experts", limits=ROUTE_LIMITS, **TRAINS)
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    from layersim.kernels.backward.route import route

    return route(logits, top_k, renormalize)


def _no_cache(shape: Shape) -> str | None:
    return None if shape.get("no_cache", 0) else "it keeps no cache, so it serves only training"


CONV_LIMITS = _no_cache, one_of("width", 2, 3, 4)


def _runs(batch: Batch) -> Any:
    from layersim.kernels.backward.conv import Runs

    return batch.memo(Runs, lambda: Runs.of(batch.lengths, batch.device))


@LIBRARY.backend("conv", "layersim_train_conv", limits=CONV_LIMITS, options=("bias", "no_cache"), **TRAINS)
def conv(x: Tensor, weight: Tensor, cache: None, batch: Batch, bias: Tensor | None = None) -> Tensor:
    from layersim.kernels.backward.conv import conv

    return conv(x, weight, bias, _runs(batch))


@LIBRARY.backend(
    "conv+gdn_inputs",
    "layersim_train_conv",
    limits=(of_part("conv", *CONV_LIMITS), of_part("gdn_inputs", one_of("key_dim", 32, 64, 128, 256))),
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

    q, k, v = conv_heads(x, weight, bias, _runs(batch), key_heads, key_dim)
    heads = q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (len(a_log), -1))
    return *heads, *Gates.apply(ba, a_log, dt_bias)


@LIBRARY.backend("optimizer", "layersim_adamw", trains=True)
def optimizer(
    weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, masters: Tensors, step: Tensor, rate: float
) -> None:
    from layersim.kernels.backward.adamw import adamw

    groups = zip(weights, gradients, means, squares, *[masters] * bool(masters), strict=True)
    adamw(list(groups), step.add_(1), (rate, BETA1, BETA2, EPS, WEIGHT_DECAY))
