"""fla's scans for the linear mixers."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.backends.fla.library import LIBRARY
from layersim.backends.limits import at_most
from layersim.backends.shared import packed_scan, refuse_gradients
from layersim.backends.tuning import TUNING_TOKENS, Lengths, tuned_at
from layersim.ops.batch import Batch
from layersim.ops.dplr import LEAST_LOG_DECAY
from layersim.ops.scan import CHUNK_TOKENS
from layersim.spec.calls import Shape

SCAN: dict[str, Any] = {"slow_compile": True, "trains": True}
KEYS = (at_most("key_dim", 256),)
GDN_KERNEL = "chunk_gated_delta_rule_fwd_kernel_inter_solve"


@LIBRARY.backend("gdn", GDN_KERNEL, limits=KEYS, options=("l2_norm",), **SCAN)
@tuned_at("gdn")
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch, l2_norm: bool = False
) -> tuple[Tensor, Tensor]:
    # Otherwise fla hands the call to FlashQLA whenever that is installed.
    os.environ["FLA_FLASH_QLA"] = "0"
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    options = {"state_v_first": True, "use_qk_l2norm_in_kernel": l2_norm}
    return packed_scan(chunk_gated_delta_rule, q, k, v, log_decay, beta, state=state, batch=batch, **options)


def _same_rows(shape: Shape) -> list[Lengths]:
    """fla tunes some kernels anew for packed sequences, and for each number of rows."""
    if len(set(shape.lengths)) > 1:
        return [(TUNING_TOKENS - 1, 1)]
    return [(-(-TUNING_TOKENS // len(shape.lengths)),) * len(shape.lengths)]


def dispatched_gdn(to_flash_qla: bool, batch: Batch, *inputs: Tensor) -> Tensor:
    """Makes the same call as transformers. fla reads the environment variable in every call."""
    os.environ["FLA_FLASH_QLA"] = str(int(to_flash_qla))
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    cu_seqlens = batch.cu_seqlens if batch.is_ragged else None
    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0]


@LIBRARY.backend("row_gdn", GDN_KERNEL, limits=KEYS, **SCAN)
@tuned_at("row_gdn", then=_same_rows)
def row_gdn(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    return dispatched_gdn(False, batch, q, k, v, log_decay, beta)


def _kda_range(shape: Shape) -> list[Lengths]:
    """fla changes kernels above 1,024 chunks over all heads, and again for a single sequence above 3,072."""
    heads = shape["value_heads"]
    chunks = heads * sum(-(-length // CHUNK_TOKENS) for length in shape.lengths)
    needed = {1024: chunks <= 3072 or len(shape.lengths) > 1, 4096: chunks > 1024}
    return [(max(1, count // heads) * CHUNK_TOKENS,) for count in needed if needed[count]]


@LIBRARY.backend("kda", "chunk_kda_fwd_kernel", limits=KEYS, **SCAN)
@tuned_at("kda", then=_kda_range)
def kda(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    # Otherwise fla may hand the call to FlashKDA.
    os.environ["FLA_FLASH_KDA"] = "0"
    from fla.ops.kda import chunk_kda

    return packed_scan(
        chunk_kda,
        *(q, k, v, a, b),
        state=state,
        batch=batch,
        A_log=a_log,
        dt_bias=dt_bias,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
    )


def _triton_lacks_gated_backward() -> bool:
    from fla import utils

    return utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1


def _can_use_tilelang() -> bool:
    from fla.backends import TileLangBackend

    return os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") != "1" and TileLangBackend.can_use()


@LIBRARY.backend("comba", "chunk_scaled_dot_comba_pkt_fwd_kernel", limits=KEYS, **SCAN)
@tuned_at("comba")
def comba(
    q: Tensor, k: Tensor, v: Tensor, p: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    from fla.ops.comba import chunk_comba

    if _triton_lacks_gated_backward() and not _can_use_tilelang():
        refuse_gradients(
            "comba backend fla needs TileLang for a backward pass on Hopper with Triton below 3.7.1; install tilelang "
            "and nvcc, and leave FLA_TILELANG and FLA_DISABLE_BACKEND_DISPATCH unset",
            *(q, k, v, p, log_decay, beta, state),
        )
    # This kernel's states have the key axis first.
    out, state = packed_scan(
        chunk_comba, q, k, v, p, log_decay, beta, state=state.mT, batch=batch, use_qk_l2norm_in_kernel=True
    )
    return out, state.mT


@LIBRARY.backend("dplr", "chunk_dplr_fwd", limits=KEYS, **SCAN)
@tuned_at("dplr")
def dplr(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, log_decay: Tensor, state: Tensor, batch: Batch, bounded: bool
) -> tuple[Tensor, Tensor]:
    from fla.ops.generalized_delta_rule import chunk_dplr_delta_rule

    # The bound raises the chunk from 16 tokens to 64. The states have the key axis first.
    out, state = packed_scan(
        chunk_dplr_delta_rule,
        *(q, k, v, a, b, log_decay),
        state=state.mT,
        batch=batch,
        scale=1.0,
        lower_bound=LEAST_LOG_DECAY if bounded else None,
    )
    return out, state.mT


@LIBRARY.backend(
    "ssd", "chunk_fwd_kernel_h", caveat="fla's ssd works in chunks of 64 tokens, whatever chunk_size is", **SCAN
)
@tuned_at("ssd")
def ssd(*args: Any) -> tuple[Tensor, Tensor]:
    """Runs as simple gated linear attention, whose kernels hold a chunk's scores in one tile of a fixed size."""
    from fla.ops.simple_gla import chunk_simple_gla

    x, b, c, dt, a_log, dt_bias, skip, states, batch, _ = args
    if _triton_lacks_gated_backward():
        refuse_gradients(
            "ssd backend fla has no backward pass on Hopper with Triton below 3.7.1; use mamba_ssm for that",
            *(x, b, c, dt, a_log, dt_bias, states),
        )
    step, group = F.softplus(dt.float() + dt_bias), x.shape[1] // b.shape[1]
    # The kernels need b and c for every head, and do not check it.
    q, k = (each[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for each in (c, b))
    inputs = q, k, x * step.to(x.dtype)[..., None], -a_log.float().exp() * step
    out, states = packed_scan(chunk_simple_gla, *inputs, state=states, batch=batch, scale=1.0, state_v_first=True)
    return torch.addcmul(out, x, skip[:, None]), states
