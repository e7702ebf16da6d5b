"""FlashQLA: the Qwen team's TileLang kernels for the gated delta rule."""

from torch import Tensor

from layersim.backends.base import Library, one_of
from layersim.backends.shared import packed_scan
from layersim.ops.batch import Batch

LIBRARY = Library("flash_qla", ("flash-qla",), "flash-qla")


@LIBRARY.backend(
    "gdn",
    "tilelang_fused_chunk_gdr_fwd",
    limits=(one_of("key_dim", 128), one_of("value_dim", 128)),
    generations=(9, 10, 12),
    sensitive=True,
    slow_compile=True,
    trains=True,
)
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    from flash_qla import chunk_gated_delta_rule

    return packed_scan(chunk_gated_delta_rule, q, k, v, log_decay, beta, state=state, batch=batch, state_v_first=True)
