"""flash-linear-attention's kernels for the ops that only a training step has."""

import os

from torch import Tensor

from layersim.backends import flash_qla
from layersim.backends.base import at_most, one_of
from layersim.backends.fla import LIBRARY
from layersim.backends.tuning import TUNING_TOKENS, Lengths, tuned_at
from layersim.ops.batch import Batch
from layersim.ops.loss import NO_TARGET
from layersim.ops.separate import in_rows, is_ragged
from layersim.spec.calls import Shape


@LIBRARY.backend("fresh_conv", "causal_conv1d_fwd_kernel", trains=True)
@tuned_at("fresh_conv")
def fresh_conv(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    # The backward pass of indexing would fill and copy, and that of `squeeze` is a view.
    return causal_conv1d(x[None], weight, bias, activation="silu", cu_seqlens=batch.cu_seqlens)[0].squeeze(0)


@LIBRARY.backend("row_conv", "causal_conv1d_fwd_kernel", trains=True)
def row_conv(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch) -> Tensor:
    return in_rows(fresh_conv(x, weight, bias, batch), batch)


def _same_rows(shape: Shape) -> list[Lengths]:
    """fla tunes some kernels anew for packed sequences, and for each number of rows."""
    if len(set(shape.lengths)) > 1:
        return [(TUNING_TOKENS - 1, 1)]
    return [(-(-TUNING_TOKENS // len(shape.lengths)),) * len(shape.lengths)]


def _dispatched(to_flash_qla: bool, batch: Batch, *inputs: Tensor) -> Tensor:
    """The call that transformers makes. fla reads the variable each time."""
    os.environ["FLA_FLASH_QLA"] = str(int(to_flash_qla))
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    cu_seqlens = batch.cu_seqlens if is_ragged(batch) else None
    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)[0]


@LIBRARY.backend(
    "row_gdn",
    "chunk_gated_delta_rule_fwd_kernel_inter_solve",
    limits=(at_most("key_dim", 256),),
    slow_compile=True,
    trains=True,
)
@tuned_at("row_gdn", then=_same_rows)
def row_gdn(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    return _dispatched(False, batch, q, k, v, log_decay, beta)


@flash_qla.LIBRARY.backend(
    "row_gdn",
    "tilelang_fused_chunk_gdr_fwd",
    limits=(one_of("key_dim", 128), one_of("value_dim", 128)),
    generations=(9, 10),
    sensitive=True,
    slow_compile=True,
    trains=True,
)
@tuned_at("row_gdn")  # for its compiled L2 norm
def row_gdn_by_flash_qla(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    return _dispatched(True, batch, q, k, v, log_decay, beta)


@LIBRARY.backend("swiglu_pair", "swiglu_fwd_kernel", trains=True)
@tuned_at("swiglu_pair")
def swiglu_pair(gate: Tensor, up: Tensor) -> Tensor:
    from fla.modules.activations import swiglu

    return swiglu(gate, up)


@LIBRARY.backend(
    "loss",
    "cross_entropy_fwd_kernel",
    "cross_entropy_bwd_kernel",
    caveat="fla's loss makes its gradients in the forward pass, and is set to sum the weight's in bf16",
    early_gradients=True,
    trains=True,
)
def loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss

    # By default the weight's gradient is an fp32 GEMM, which takes longer than all the rest.
    return fused_linear_cross_entropy_loss(x, targets, weight, ignore_index=NO_TARGET, accumulate_grad_in_fp32=False)
