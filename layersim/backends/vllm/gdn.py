"""The steps of vLLM's gated delta rule and KDA layers."""

from functools import cache as once
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from layersim.backends.limits import at_most, offsets_fit, one_of
from layersim.backends.shared import packed_scan, refuse_gradients
from layersim.backends.tuning import tuned_at
from layersim.backends.vllm.library import LIBRARY
from layersim.ops.batch import Batch
from layersim.ops.scan import CHUNK_TOKENS, qkv_channels
from layersim.spec.calls import Shape


@LIBRARY.backend("conv", "_causal_conv1d_fwd_kernel", limits=(one_of("width", 2, 3, 4),), options=("bias",))
def conv(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
    refuse_gradients("conv backend vllm has no backward pass; use fla for that", x, weight, bias)
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    def tables() -> SimpleNamespace:
        offsets = torch.tensor(batch.offsets, dtype=torch.int32)
        counts, sequences, starts = compute_causal_conv1d_metadata(offsets, device=x.device)
        return SimpleNamespace(nums_dict=counts, batch_ptr=sequences, token_chunk_offset_ptr=starts)

    # Without the tables, every call would wait for the GPU.
    metadata = batch.memo("vllm conv", tables)
    return causal_conv1d_fn(
        x.T, weight, bias, cache.mT, batch.cu_seqlens, batch.slots, batch.continues, metadata=metadata
    ).T


@LIBRARY.backend("gdn_inputs", "_fused_post_conv_kernel", limits=(offsets_fit(qkv_channels),))
def gdn_inputs(
    qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
) -> tuple[Tensor, ...]:
    from vllm.third_party.flash_linear_attention.ops.fused_gdn_prefill_post_conv import fused_post_conv_prep

    b, a = ba.chunk(2, dim=1)
    value_dim = (qkv.shape[1] - 2 * key_heads * key_dim) // len(a_log)
    return fused_post_conv_prep(qkv, a, b, a_log, dt_bias, key_heads, key_dim, value_dim)


@LIBRARY.backend("state_load", options=("cache_bytes",))
def state_load(cache: Tensor, batch: Batch) -> Tensor:
    state = cache[batch.slots]
    state[~batch.continues] = 0
    return state.float()


def _starts_fit(shape: Shape) -> str | None:
    """The kernels compute where each sequence's rows and states start in 32 bits, and later offsets in 64."""
    heads, key_dim, value_dim = shape["value_heads"], shape["key_dim"], shape["value_dim"]
    earlier = shape.lengths[:-1]
    chunks = sum(-(-length // CHUNK_TOKENS) for length in earlier)
    if heads * max(sum(earlier) * max(key_dim, value_dim), (chunks + 1) * key_dim * value_dim) <= 2**31:
        return None
    return f"its 32-bit offsets do not reach the last of these {len(shape.lengths):,} sequences; use --chunk"


@once
def _shared_tuners() -> list[tuple[Any, list[str], list[Any]]]:
    """The autotuners of the scan and the solve, which GDN and KDA both run, with their own keys and candidates."""
    from vllm.third_party.flash_linear_attention.ops import chunk_delta_h, solve_tril

    scan = chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64.fn
    return [(tuner, tuner.keys, tuner.configs) for tuner in (scan, solve_tril.merge_16x16_to_64x64_inverse_kernel.fn)]


def _tune_for(op: str) -> None:
    """Gives KDA its own autotuning keys. Otherwise each op would inherit the tiles of whichever ran first.

    vLLM tunes GDN's scan on one chunk, where all pipeline depths take the same time, so only the first is kept.
    """
    for tuner, keys, _ in _shared_tuners():
        tuner.keys = [*keys, "H"] if op == "kda" else keys
    scan, _, configs = _shared_tuners()[0]
    scan.configs = [config for config in configs if op == "kda" or config.num_stages == configs[0].num_stages]


@LIBRARY.backend(
    "gdn",
    "chunk_scaled_dot_kkt_fwd_kernel",
    limits=(at_most("key_dim", 256), _starts_fit),
    slow_compile=True,
    tunes_alone=True,
    revision=1,
    caveat="vllm's gdn keeps the tiles that win a near tie at its first call; tuned on a busy host, it can take twice "
    "as long (see docs/reference/measuring.md)",
)
@tuned_at("gdn", 64)  # the length of vLLM's own warm-up
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    from vllm.third_party.flash_linear_attention.ops import chunk, index, utils

    _tune_for("gdn")
    indices, offsets = batch.memo(
        "vllm gdn",
        lambda: (
            index.prepare_chunk_indices(batch.cu_seqlens, utils.FLA_CHUNK_SIZE),
            index.prepare_chunk_offsets(batch.cu_seqlens, utils.FLA_CHUNK_SIZE),
        ),
    )
    return packed_scan(
        chunk.chunk_gated_delta_rule,
        *(q, k, v, log_decay, beta),
        state=state,
        batch=batch,
        chunk_indices=indices,
        chunk_offsets=offsets,
    )


def _kda_row_elements(shape: Shape) -> int:
    """The most elements that one token has in the inputs, a chunk's scores or a chunk's state."""
    key_dim, value_dim = shape["key_dim"], shape["value_dim"]
    return shape["value_heads"] * max(key_dim, value_dim, CHUNK_TOKENS, key_dim * value_dim // CHUNK_TOKENS)


@LIBRARY.backend(
    "kda",
    "kda_gate_cumsum_fwd_kernel",
    limits=(at_most("key_dim", 256), offsets_fit(_kda_row_elements), _starts_fit),
    slow_compile=True,
)
@tuned_at("kda")
def kda(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    refuse_gradients("kda backend vllm has no backward pass; use fla for that", q, k, v, a, b, a_log, dt_bias, state)
    from vllm.third_party.flash_linear_attention.ops.kda import chunk_kda_with_fused_gate

    _tune_for("kda")
    if q.shape[1] != v.shape[1]:  # the kernels need a key head for each value head, and do not check it
        q, k = (x[:, :, None].expand(-1, -1, v.shape[1] // x.shape[1], -1).flatten(1, 2) for x in (q, k))
    # It writes its output over v.
    return packed_scan(
        chunk_kda_with_fused_gate,
        *(q, k, v, a, b.float().sigmoid()),
        state=state,
        batch=batch,
        A_log=a_log,
        g_bias=dt_bias,
        use_qk_l2norm_in_kernel=True,
    )


@LIBRARY.backend("state_store", options=("cache_bytes",))
def state_store(out: Tensor, state: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    cache[batch.slots] = state.to(cache.dtype)
    # The scan runs inside an opaque op, which fills a buffer that the compiled graph has zeroed.
    return torch.zeros_like(out).copy_(out)


@LIBRARY.backend("gated_norm", "layer_norm_fwd_kernel", limits=(offsets_fit(lambda s: s["heads"] * s["dim"]),))
def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    from vllm.third_party.flash_linear_attention.ops.layernorm_guard import rmsnorm_fn

    return rmsnorm_fn(x.flatten(0, 1), weight, None, z=z.flatten(0, 1), eps=eps).view(len(x), -1)
