"""The gated delta rule as fla's benchmark times it, for setting it beside the mixers that normalise their own keys."""

from torch import Tensor

from layersim.ops.base import FP32, Sampler
from layersim.ops.batch import Batch
from layersim.ops.gdn import Gdn, l2_normed
from layersim.ops.low_rank_scan import DeltaRule, decay_rates
from layersim.spec.calls import Shape


class GdnL2(DeltaRule):
    name, variant_of = "gdn_l2", "gdn"
    consumes = (5,)
    setting = Gdn.setting

    @staticmethod
    def reference(
        q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """`gdn`, after L2-normalising q and k."""
        return Gdn.reference(l2_normed(q), l2_normed(k), v, log_decay, beta, state, batch)

    def gate_bytes(self, shape: Shape) -> int:
        return 2 * shape["value_heads"] * FP32

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        return -make.uniform(len(k), heads) * decay_rates(heads, make), make.uniform(len(k), heads)
