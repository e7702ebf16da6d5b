"""The steps of vLLM's Triton mixture of experts, with the tiles that vLLM itself would choose."""

from functools import cache

import torch
from torch import Tensor

from layersim.backends.base import FP8_CARDS, at_most
from layersim.backends.vllm.dense import swiglu
from layersim.backends.vllm.fp8 import quantize
from layersim.backends.vllm.library import LIBRARY
from layersim.spec.calls import Shape
from layersim.spec.precision import BLOCK, Scaling

FP8_TILES = "fp8_w8a8"


@LIBRARY.backend("route", "topkGating", "moeTopK")
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    weights, ids, _ = fused_topk(logits, logits, top_k, renormalize)
    return weights, ids


@cache
def _expert_map(first: int, held: int, experts: int, device: torch.device) -> Tensor | None:
    if held == experts:
        return None
    places = torch.full((experts,), -1, dtype=torch.int32)
    places[first : first + held] = torch.arange(held)
    return places.to(device)


def _tiles_used(shape: Shape, dtype: str | None = None, block: int = 0) -> str:
    from vllm.model_executor.layers.fused_moe.fused_moe import get_config_file_name, get_moe_configs

    name = get_config_file_name(shape["held"], shape["width"], dtype, [block, block])
    tuned = get_moe_configs(shape["held"], shape["width"], dtype, block, block)
    return f"vllm's experts use the tiles of {name}" if tuned else f"vllm's experts use default tiles: no {name}"


@LIBRARY.backend("moe", "fused_moe_kernel", limits=(at_most("experts", 992),), sensitive=True, note=_tiles_used)
def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int) -> Tensor:
    """`fused_experts` up to its last kernel, the sum, which belongs to `moe_sum`."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        _prepare_expert_assignment,
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )

    tokens, top_k = ids.shape
    tiles = try_get_optimal_moe_config(gate_up.shape, down.shape, top_k, None, tokens)
    places = _expert_map(first, len(down), experts, x.device)
    assignment = _prepare_expert_assignment(ids, tiles, tokens, top_k, experts, places)

    def project(rows: Tensor, weight: Tensor, scale: Tensor | None, repeats: int) -> Tensor:
        out = x.new_empty(tokens, top_k, weight.shape[1])
        quantised = dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False)
        invoke_fused_moe_triton_kernel(
            *(rows, weight, out, None, None, scale, *assignment, scale is not None, repeats, tiles),
            compute_type=tl.bfloat16,
            per_channel_quant=False,
            **quantised,
        )
        return out

    return project(swiglu(project(x, gate_up, None, top_k).flatten(0, 1)), down, weights, 1)


@LIBRARY.backend(
    "moe_fp8",
    "fused_moe_kernel",
    limits=(at_most("experts", 992),),
    generations=FP8_CARDS,
    sensitive=True,
    note=lambda shape: _tiles_used(shape, FP8_TILES, BLOCK * shape["by_block"]),
)
def experts_fp8(
    x: Tensor,
    x_scales: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    weights: Tensor,
    ids: Tensor,
    first: int,
    experts: int,
    scale: Tensor | None,
    scaling: Scaling,
) -> Tensor:
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    (tokens, top_k), blocks = ids.shape, [BLOCK, BLOCK] if scaling == "block" else None
    tiles = fused_moe.try_get_optimal_moe_config(gate_up.shape, down.shape, top_k, FP8_TILES, tokens, blocks)
    places = _expert_map(first, len(down), experts, x.device)
    assignment = fused_moe._prepare_expert_assignment(ids, tiles, tokens, top_k, experts, places)

    def project(rows: tuple[Tensor, Tensor], weight: Tensor, scales: Tensor, routed: Tensor | None) -> Tensor:
        out = x.new_empty(tokens, top_k, weight.shape[1], dtype=torch.bfloat16)
        fused_moe.invoke_fused_moe_triton_kernel(
            *(rows[0], weight, out, rows[1], scales, routed, *assignment),
            *(routed is not None, top_k if routed is None else 1, tiles),
            compute_type=tl.bfloat16,
            use_fp8_w8a8=True,
            per_channel_quant=scaling == "row",
            block_shape=blocks,
            **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
        )
        return out

    # vLLM gives this kernel row-major scales.
    hidden = swiglu(project((x, x_scales.contiguous()), gate_up, gate_up_scales, None).flatten(0, 1))
    rows = per_token_group_quant_fp8(hidden, BLOCK, use_ue8m0=False) if blocks else quantize(hidden, scale, scaling)
    return project(rows, down, down_scales, weights)


@LIBRARY.backend("moe_sum", "moe_sum", "reduce_kernel")
def moe_sum(routed: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    from vllm._custom_ops import moe_sum

    total = routed.new_empty(len(routed), routed.shape[2])
    moe_sum(routed, total)
    # vLLM sums into its workspace and copies from there.
    total = total.clone()
    return total if shared is None or shared_gate is None else total + torch.sigmoid(shared_gate) * shared
