"""The traffic between data-parallel replicas, and how much of it a step waits for."""

from collections.abc import Mapping, Sequence

from layersim.estimate import links
from layersim.planning.plan import Plan
from layersim.planning.training.sharing import weight_collectives
from layersim.planning.training.stages import EMBEDDING
from layersim.spec.cards import Card
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE
from layersim.spec.results.step import OpRow, RowSource, least_sure

BLOCK = "replicas"
OVERLAP = (
    "traffic between replicas is assumed to hide behind the pass that it belongs to, without slowing it; the rows hold "
    "what exceeds that pass, and the embedding's, which has no compute beside it"
)


def replica_rows(
    plan: Plan,
    card: Card,
    compute: Sequence[OpRow],
    inter_node_bytes_per_s: float | None,
    shares: Mapping[str, float] | None = None,
) -> tuple[list[OpRow], float]:
    """Returns rows for the traffic that compute does not hide, and the time of all the traffic.

    `shares` has the part of each block name's weights that a pipeline stage holds.
    """
    rows, traffic_ms, windows_ms = [], 0.0, dict.fromkeys((FORWARD, BACKWARD), 0.0)
    for row in compute:
        if (phase := BACKWARD if row.phase == RECOMPUTE else row.phase) in windows_ms:
            windows_ms[phase] += row.ms / plan.mode.micro_batches
    for phase, op, rounds, parts in weight_collectives(plan):
        calls, all_ms, bare_ms, sources = 0, 0.0, 0.0, list[RowSource]()
        for copies, messages in parts:
            for block, (count, size_bytes) in messages.items():
                ms, source = links.replicas_ms(card.key, op, copies, size_bytes / count, inter_node_bytes_per_s)
                held = round(count * shares[block]) if shares else count
                calls, all_ms, bare_ms = calls + held, all_ms + held * ms, bare_ms + held * ms * (block == EMBEDDING)
                sources.append(source)
        hidden_ms = min(windows_ms[phase], all_ms - bare_ms)
        windows_ms[phase], traffic_ms = windows_ms[phase] - hidden_ms, traffic_ms + rounds * all_ms
        exposed_ms = rounds * (all_ms - hidden_ms)
        rows.append(
            OpRow(op, BLOCK, links.NCCL, phase, rounds * calls, exposed_ms, least_sure(sources), collective=True)
        )
    return rows, traffic_ms
