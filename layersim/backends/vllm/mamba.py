"""The steps of vLLM's Mamba2 layer."""

from typing import Any

from torch import Tensor

from layersim.backends.limits import WHOLE_GROUPS, one_of
from layersim.backends.shared import refuse_gradients
from layersim.backends.tuning import tuned_at
from layersim.backends.vllm.library import LIBRARY
from layersim.ops.base import empty
from layersim.spec.models.blocks import SSD_CHUNKS


@LIBRARY.backend("ssd", "_chunk_scan_fwd_kernel", limits=(one_of("chunk_size", *SSD_CHUNKS),), slow_compile=True)
@tuned_at("ssd")
def ssd(*args: Any) -> tuple[Tensor, Tensor]:
    x, b, c, dt, a_log, dt_bias, skip, states, batch, chunk_size = args
    refuse_gradients("ssd backend vllm has no backward pass; use mamba_ssm for that", *args)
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
