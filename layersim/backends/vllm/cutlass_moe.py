"""vLLM's CUTLASS experts, which it runs for FP8 checkpoints with a scale for each row."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from layersim.backends.limits import at_most, multiple_of, scaled_by
from layersim.backends.shared import expert_map
from layersim.backends.vllm.library import LIBRARY
from layersim.spec.models.precision import GEMM_MULTIPLE


@cache
def _strides(held: int, width: int, device: torch.device) -> Tensor:
    return torch.full((held,), width, dtype=torch.int64, device=device)


@cache
def _sort_buffers(most_tokens: int, top_k: int, experts: int, held: int, device: torch.device) -> Any:
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import MoEPermuteScratch

    # In versions that have `reserve`, the buffers grow as needed.
    capacity = () if hasattr(MoEPermuteScratch, "reserve") else (most_tokens, top_k)
    return MoEPermuteScratch(*capacity, experts, held, device)


@LIBRARY.backend(
    "moe_summed",
    "get_group_gemm_starts",
    name="vllm_cutlass",
    limits=(
        scaled_by("row"),
        at_most("experts", 1024),
        multiple_of("hidden", GEMM_MULTIPLE),
        multiple_of("width", GEMM_MULTIPLE),
    ),
    generations=(9,),
    sensitive=True,
)
def experts(*args: Any) -> Tensor:
    """vLLM's last kernel puts the rows back in the tokens' order, weighs them and sums them."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    x, x_scales, gate_up, gate_up_scales, down, down_scales, weights, ids, first, experts, _, _ = args
    (tokens, top_k), (held, hidden, width) = ids.shape, down.shape
    out = x.new_empty(tokens, hidden, dtype=torch.bfloat16)
    run_cutlass_moe_fp8(
        *(out, x, gate_up, down, ids, MoEActivation.SILU, experts, expert_map(first, held, experts, x.device)),
        w1_scale=gate_up_scales,
        w2_scale=down_scales,
        a1q_scale=x_scales,
        a2_scale=None,
        ab_strides1=_strides(held, hidden, x.device),
        ab_strides2=_strides(held, width, x.device),
        c_strides1=_strides(held, 2 * width, x.device),
        c_strides2=_strides(held, hidden, x.device),
        workspace13=out.new_empty(tokens * top_k, 2 * width),
        workspace2=out.new_empty(tokens * top_k, max(width, hidden)),
        expert_num_tokens=None,
        out_dtype=out.dtype,
        per_act_token=True,
        per_out_ch=True,
        use_batched_format=False,
        topk_weights=weights,
        # Rounding up keeps the cached buffers few.
        permute_scratch=_sort_buffers(1 << (tokens - 1).bit_length(), top_k, experts, held, x.device),
    )
    return out[:, None]
