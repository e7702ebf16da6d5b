"""Takes a MoE block's tokens through experts that lie on several ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layersim.blocks.context import BuildContext, Ops
from layersim.blocks.fp8 import Operand
from layersim.blocks.ranks.loads import typical_logits
from layersim.ops.batch import Batch
from layersim.ops.exchanges.experts import Delivery
from layersim.ops.expert_loads import busiest_load
from layersim.ops.moe import Route
from layersim.spec.models.blocks import ExpertsSpec
from layersim.spec.request.parallelism import GATHERED, LOW_LATENCY

RunExperts = Callable[[Any, Tensor, Any, int, int], Tensor]
"""Takes the rows, their weights and ids, the first held expert and the number of all, as the `moe` ops do."""


class ExpertExchange:
    """Dispatches a rank's tokens, runs its experts and combines. A rank that runs alone stands for the busiest one."""

    def __init__(self, context: BuildContext, ops: Ops, spec: ExpertsSpec) -> None:
        self._context, self._ops, self._spec = context, ops, spec
        self._held = context.rank.experts(spec)
        self.gathered = context.rank.parallelism.all2all == GATHERED
        """Whether every rank gets all tokens. A token's choices then come back summed."""

    def __call__(self, run: RunExperts, x: Tensor | Operand, weights: Tensor, ids: Any, batch: Batch) -> Tensor:
        """Returns [tokens, top_k or 1, hidden]. If ids is no tensor, the experts route, and weights are the logits."""
        ops, spec, held = self._ops, self._spec, self._held
        own_ids = ids if isinstance(ids, Tensor) else None
        delivery = self._delivery(len(x), weights.dtype if own_ids is None else None, batch)
        dispatch = ops.dispatch if self.gathered else ops.dispatch_deepep
        if isinstance(x, Operand):
            by_row = self._context.precision.scaling != "tensor"
            values, scales, weights, own_ids = dispatch(x.values, x.scales if by_row else None, weights, ids, delivery)
            x = Operand(values, scales if by_row else x.scales, len(values))
        else:
            x, _, weights, own_ids = dispatch(x, None, weights, own_ids, delivery)
        if not self.gathered:
            return ops.combine_deepep(run(x, weights, own_ids, 0, len(held)), delivery)
        routed = run(x, weights, ids if own_ids is None else own_ids, held.start, spec.experts)
        return ops.combine(ops.moe_sum(routed, None, None), delivery)

    def _delivery(self, tokens: int, logits_dtype: torch.dtype | None, batch: Batch) -> Delivery:
        """Gathered tokens fall evenly on the ranks, so the busiest one's further load takes the form of more tokens.

        A skewed routing is uneven by itself.
        """
        spec, peers, routing = self._spec, self._context.expert_peers, self._context.rank.routing
        everyone = self._all_tokens(tokens)
        load = busiest_load(routing, everyone, spec.top_k, spec.experts, peers.ranks)
        if self.gathered:
            received = everyone if routing == "skewed" else round(everyone * load)
        else:
            received = max(1, round(everyone * spec.top_k / peers.ranks * load))
        draw = partial(self._routing, round(everyone * load), received, logits_dtype)

        def routing_of_rows() -> tuple[Tensor, Tensor | None]:
            return peers.prepared((self._context.values.routing, spec, received, logits_dtype), draw)

        low_latency = self._context.rank.parallelism.all2all_in(batch.decodes) == LOW_LATENCY
        return Delivery(peers, tokens, spec.top_k, spec.experts, received, routing_of_rows, low_latency)

    def _all_tokens(self, own: int) -> int:
        """Those of all expert ranks. The rows that only pad the TP ranks' shares to one size go to no expert."""
        layout = self._context.rank.parallelism
        rows, tp_groups = layout.expert_ranks * own, -(-layout.expert_ranks // layout.tp)
        return min(rows, tp_groups * self._context.token_shares.tokens) if layout.sequence_parallel else rows

    def _routing(self, tokens: int, rows: int, logits_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        context, spec, held = self._context, self._spec, len(self._held)
        like = context.empty(rows if self.gathered else tokens, spec.experts, dtype=logits_dtype or torch.float32)
        logits = typical_logits(context.values.routing, like, spec.top_k, held)
        if logits_dtype:
            return logits.roll(self._held.start, 1), None
        weights, ids = Route.reference(logits, spec.top_k, True)
        if self.gathered:
            return weights, (ids + self._held.start) % spec.experts
        # The rows are the choices of the held experts. Those of the others fill up a draw that has too few.
        chosen = (ids.flatten() >= held).to(torch.uint8).argsort(stable=True)[:rows]
        return weights.flatten()[chosen, None], ids.flatten()[chosen, None] % held
