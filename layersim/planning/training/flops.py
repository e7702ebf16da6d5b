"""The FLOPs that MFU counts."""

from dataclasses import replace

from layersim.ops import OPS
from layersim.planning.plan import Plan
from layersim.spec.calls import Call
from layersim.spec.request.parallelism import Rank


def model_flops(plan: Plan) -> float:
    """Those of the mean rank's two passes. A busy expert rank's further tokens and CP's second scans do not count."""
    layout = plan.rank.parallelism
    if (plain := replace(layout, cp=1, expert_ranks=1, all2all=None)) != layout:
        plan = plan.changed(rank=Rank(plan.rank.config, plain, 0), precision=replace(plan.precision, fusions=()))

    def share(call: Call) -> float:
        op, by_token = OPS[call.op], layout.sequence_parallel and plan.whole[call.block].routed_parameters
        flops = plan.repeats(call) * op.flops(call.shape) * (1 + op.backward_products(call.shape))
        return flops / layout.cp / (layout.tp if by_token else 1)

    return sum(map(share, plan.block_calls))
