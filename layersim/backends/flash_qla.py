"""FlashQLA: the Qwen team's TileLang kernels for the gated delta rule."""

from typing import Any

from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.fla.scans import dispatched_gdn
from layersim.backends.limits import one_of
from layersim.backends.shared import packed_scan
from layersim.backends.tuning import tuned_at
from layersim.ops.batch import Batch
from layersim.ops.scan import CHUNK_TOKENS
from layersim.spec.calls import Shape

LIBRARY = Library("flash_qla", ("flash-qla",), "flash-qla")
KERNEL = "tilelang_fused_chunk_gdr_fwd"
HEADS = one_of("key_dim", 128), one_of("value_dim", 128)
SCAN: dict[str, Any] = {"limits": HEADS, "sensitive": True, "slow_compile": True, "trains": True}


def _partial_chunks(shape: Shape) -> tuple[str, tuple[float, ...]]:
    """A sequence's last, partial chunk takes longer than a whole one, by an amount that grows with its tokens."""
    return "", (shape["value_heads"] * sum(length % CHUNK_TOKENS for length in shape.lengths),)


@LIBRARY.backend("gdn", KERNEL, generations=(9, 10, 12), path=_partial_chunks, **SCAN)
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    from flash_qla import chunk_gated_delta_rule

    return packed_scan(chunk_gated_delta_rule, q, k, v, log_decay, beta, state=state, batch=batch, state_v_first=True)


@LIBRARY.backend("row_gdn", KERNEL, generations=(9, 10), **SCAN)
@tuned_at("row_gdn")  # for its compiled L2 norm
def row_gdn(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
    return dispatched_gdn(True, batch, q, k, v, log_decay, beta)
