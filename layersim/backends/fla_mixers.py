"""flash-linear-attention's kernels for the mixers other than GDN."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.backends.base import at_most
from layersim.backends.fla import LIBRARY, delta_rule, gated_norm_range
from layersim.backends.gradients import refuse_gradients
from layersim.backends.shared import packed_scan
from layersim.backends.ssd_limits import WHOLE_GROUPS
from layersim.backends.tuning import Lengths, tuned_at
from layersim.ops.batch import Batch
from layersim.ops.dplr import LEAST_LOG_DECAY
from layersim.ops.gdn import CHUNK_TOKENS
from layersim.spec.calls import Shape

SCAN: dict[str, Any] = {"slow_compile": True, "trains": True}
KEYS = (at_most("key_dim", 256),)


def _triton_lacks_gated_backward() -> bool:
    from fla import utils

    return utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1


def _can_use_tilelang() -> bool:
    from fla.backends import TileLangBackend

    return os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") != "1" and TileLangBackend.can_use()


@LIBRARY.backend("gdn_l2", "chunk_gated_delta_rule_fwd_kernel_inter_solve", limits=KEYS, **SCAN)
@tuned_at("gdn_l2")
def gdn_l2(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    return delta_rule(q, k, v, log_decay, beta, state=state, batch=batch, use_qk_l2norm_in_kernel=True)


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
    """Runs as simple gated linear attention, whose kernels hold a chunk's scores in one tile of a fixed size."""
    from fla.ops.simple_gla import chunk_simple_gla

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


@LIBRARY.backend("group_norm", "layer_norm_fwd_kernel_group", limits=WHOLE_GROUPS, trains=True)
def group_norm(x: Tensor, z: Tensor, mean_square: None, weight: Tensor, groups: int, eps: float) -> Tensor:
    from fla.modules.norm.layernorm_gated import rmsnorm_fn

    return rmsnorm_fn(x, weight, None, z=z, eps=eps, group_size=x.shape[1] // groups, norm_before_gate=False)


@LIBRARY.backend("sigmoid_norm", "layer_norm_gated_fwd_kernel", trains=True)
@tuned_at("sigmoid_norm", then=gated_norm_range)
def sigmoid_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, z, weight, None, activation="sigmoid", eps=eps).flatten(1)
