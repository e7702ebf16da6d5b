"""Our kernels for the few tokens of a decode step."""

from typing import Any

import torch
from torch import Tensor

from layersim.backends.limits import Limit, at_most, multiple_of, one_of
from layersim.backends.triton.library import HOPPER, LIBRARY, ROUTE_LIMITS, of_part
from layersim.kernels.decode.tiles import cublas_wins, linear_tile
from layersim.ops.batch import PAGE_TOKENS, DecodeBatch
from layersim.ops.dense import Linear
from layersim.spec.calls import Shape


def _few_tokens(most: int) -> Limit:
    return lambda shape: None if shape.tokens <= most else f"it is for decode steps of at most {most} tokens"


def _linear_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    sizes = shape.tokens, shape["outputs"], shape["inputs"]
    return ("cuBLAS", (shape["inputs"],)) if cublas_wins(*sizes) else _tile_path(*sizes)


def _fused_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    return _tile_path(shape.tokens, shape["linear.outputs"], shape["linear.inputs"])


def _tile_path(tokens: int, outputs: int, inputs: int) -> tuple[str, tuple[float, ...]]:
    """One program walks along all inputs, which bounds the time of a projection with few outputs."""
    return "vectors" if linear_tile(tokens, outputs, inputs).tokens == 1 else "tiles", (inputs,)


PROJECTION: dict[str, Any] = {
    "limits": (_few_tokens(64), of_part("linear", multiple_of("inputs", 64), multiple_of("outputs", 16))),
    "generations": HOPPER,
    "path": _fused_path,
}


@LIBRARY.backend(
    "linear",
    *("layersim_skinny_linear", "nvjet", "gemm", "gemv"),
    limits=(_few_tokens(256), multiple_of("inputs", 64)),
    generations=HOPPER,
    path=_linear_path,
)
def linear(x: Tensor, weight: Tensor) -> Tensor:
    from layersim.kernels.decode.linear import linear

    return Linear.reference(x, weight) if cublas_wins(len(x), *weight.shape) else linear(x, weight)


@LIBRARY.backend("linear+swiglu", "layersim_skinny_linear", **PROJECTION)
def linear_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    from layersim.kernels.decode.linear import linear

    return linear(x, weight, swiglu=True)


@LIBRARY.backend("linear+shared_gate", "layersim_skinny_linear", **PROJECTION)
def linear_shared_gate(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    from layersim.kernels.decode.linear import linear

    return linear(x, weight, gate)


@LIBRARY.backend("route", "layersim_route", name="triton_decode", limits=ROUTE_LIMITS)
def route(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.decode.route import route

    return route(*args)


@LIBRARY.backend(
    "linear+route",
    "layersim_router",
    limits=(
        _few_tokens(256),
        of_part("linear", multiple_of("inputs", 512)),
        of_part("route", multiple_of("experts", 32), *ROUTE_LIMITS),
    ),
    generations=HOPPER,
)
def linear_route(*args: Any) -> tuple[Tensor, Tensor]:
    from layersim.kernels.decode.route import linear_route

    return linear_route(*args)


@LIBRARY.backend(
    "moe",
    "layersim_choice_up",
    "layersim_expert_up",
    name="triton_decode",
    limits=(
        _few_tokens(256),
        multiple_of("hidden", 256),
        multiple_of("width", 32),
        at_most("width", 1024),
        at_most("top_k", 16),
    ),
    generations=HOPPER,
    sensitive=True,
)
def experts(*args: Any) -> Tensor:
    from layersim.kernels.decode.experts import experts

    return experts(*args)


@LIBRARY.backend("moe_add", "layersim_moe_add")
def moe_add(routed: Tensor, shared: Tensor) -> Tensor:
    from layersim.kernels.decode.moe_add import moe_add

    return moe_add(routed, shared)


@LIBRARY.backend(
    "conv_decode+gdn_decode+gated_norm",
    "layersim_gdn_step",
    limits=(
        of_part("conv", one_of("width", 2, 4)),
        of_part("gdn", one_of("key_dim", 32, 64, 128), one_of("value_dim", 32, 64, 128)),
    ),
    options=("gdn.cache_bytes",),
)
def gdn_step(x: Tensor, weight: Tensor, cache: Tensor, batch: DecodeBatch, ba: Tensor, *rest: Any) -> Tensor:
    from layersim.kernels.decode.gdn import gdn_step

    a_log, dt_bias, pool, z, norm_weight, eps = rest
    size = len(x), ba.shape[1] // 2
    readers = batch.memo((gdn_step, size), lambda: x.new_zeros(size, dtype=torch.int32))
    return gdn_step(x, weight, cache, batch.slots, ba, a_log, dt_bias, pool, z, norm_weight, readers, eps)


def _small_groups(shape: Shape) -> str | None:
    return None if shape["heads"] <= 32 * shape["kv_heads"] else "it needs at most 32 heads for each KV head"


@LIBRARY.backend(
    "attention_decode",
    "layersim_attend_part",
    limits=(one_of("head_dim", 64, 128, 256), _small_groups),
    generations=HOPPER,
)
def attention_decode(q: Tensor, cache: Tensor, batch: DecodeBatch) -> Tensor:
    from layersim.kernels.decode.attention import attention

    return attention(q, cache, batch.page_table, batch.used_kv_lengths, PAGE_TOKENS)
