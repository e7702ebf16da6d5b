"""The steps of vLLM's Mamba2 layer, and Nemotron-H's experts."""

from types import SimpleNamespace

import torch
from torch import Tensor

from layersim.backends.base import at_most, one_of
from layersim.backends.gradients import refuse_gradients
from layersim.backends.shared import tuned_at
from layersim.backends.ssd_limits import WHOLE_GROUPS
from layersim.backends.vllm.library import LIBRARY
from layersim.backends.vllm.moe import _expert_map, _tiles_used
from layersim.ops.base import empty
from layersim.ops.batch import Batch
from layersim.spec.model import SSD_CHUNKS


@LIBRARY.backend("conv_bias", "_causal_conv1d_fwd_kernel", limits=(one_of("width", 2, 3, 4),))
def conv_bias(x: Tensor, weight: Tensor, bias: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    refuse_gradients("conv backend vllm has no backward pass; use fla for that", x, weight, bias)
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    def tables() -> SimpleNamespace:
        offsets = torch.tensor(batch.offsets, dtype=torch.int32)
        counts, sequences, starts = compute_causal_conv1d_metadata(offsets, device=x.device)
        return SimpleNamespace(nums_dict=counts, batch_ptr=sequences, token_chunk_offset_ptr=starts)

    metadata = batch.memo("vllm conv", tables)
    return causal_conv1d_fn(
        x.T, weight, bias, cache.mT, batch.cu_seqlens, batch.slots, batch.continues, metadata=metadata
    ).T


@LIBRARY.backend("ssd", "_chunk_scan_fwd_kernel", limits=(one_of("chunk_size", *SSD_CHUNKS),), slow_compile=True)
@tuned_at("ssd", 8192)
def ssd(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    states: Tensor,
    batch: Batch,
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    inputs = x, b, c, dt, a_log, dt_bias, skip, states
    refuse_gradients("ssd backend vllm has no backward pass; use mamba_ssm for that", *inputs)
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
    from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

    # Making the tables waits for the GPU.
    tables = batch.memo(("vllm ssd", chunk_size), lambda: compute_varlen_chunk_metadata(batch.cu_seqlens, chunk_size))
    out = empty(x)
    finals = mamba_chunk_scan_combined_varlen(
        *(x, dt, -a_log.float().exp(), b, c, chunk_size, batch.cu_seqlens, *tables, out),
        D=skip,
        dt_bias=dt_bias,
        initial_states=states,
        dt_softplus=True,
        state_dtype=states.dtype,
    )
    return out, finals


@LIBRARY.backend("group_norm", "_layer_norm_fwd_1pass_kernel", limits=WHOLE_GROUPS)
def group_norm(x: Tensor, z: Tensor, mean_square: None, weight: Tensor, groups: int, eps: float) -> Tensor:
    refuse_gradients("gated_norm backend vllm has no backward pass; use mamba_ssm or fla for that", x, z, weight)
    from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

    return rms_norm_gated(x, weight, None, z=z, eps=eps, group_size=x.shape[1] // groups, norm_before_gate=False)


@LIBRARY.backend(
    "moe_relu2",
    "fused_moe_kernel",
    limits=(at_most("experts", 992),),
    sensitive=True,
    note=_tiles_used,
)
def experts_relu2(
    x: Tensor, up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int
) -> Tensor:
    refuse_gradients("moe backend vllm has no backward pass; use torch for that", x, up, down, weights)
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe import fused_moe

    tokens, top_k = ids.shape
    tiles = fused_moe.try_get_optimal_moe_config(up.shape, down.shape, top_k, None, tokens)
    places = _expert_map(first, len(down), experts, x.device)
    assignment = fused_moe._prepare_expert_assignment(ids, tiles, tokens, top_k, experts, places)

    def project(rows: Tensor, weight: Tensor, scale: Tensor | None, repeats: int) -> Tensor:
        out = x.new_empty(tokens, top_k, weight.shape[1])
        fused_moe.invoke_fused_moe_triton_kernel(
            *(rows, weight, out, None, None, scale, *assignment, scale is not None, repeats, tiles),
            compute_type=tl.bfloat16,
            per_channel_quant=False,
            **dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
        )
        return out

    # Two kernels, as in vLLM.
    return project(project(x, up, None, top_k).flatten(0, 1).relu_().square(), down, weights, 1)
