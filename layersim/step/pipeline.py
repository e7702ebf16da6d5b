"""What a pipeline adds to the mean stage's work: the traffic between stages and replicas, and the bubble."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from layersim.estimate import links
from layersim.ops.base import BF16
from layersim.planning.plan import Plan
from layersim.planning.training.schedule import schedule_time
from layersim.planning.training.stages import stages_of
from layersim.spec.cards import Card
from layersim.spec.request.training import PIPELINE
from layersim.spec.results.step import OpRow, least_sure
from layersim.step import replicas

NOTE = (
    "the rows are the mean over the pipeline's stages; `bubble` is the time that a stage idles in the 1F1B schedule, "
    "and `send` is the delay from the traffic between stages, which is assumed to hold up only its receiver"
)


def pipeline_rows(
    plan: Plan,
    card: Card,
    rows: Sequence[OpRow],
    inter_node_bytes_per_s: float | None,
    assumed: Callable[[OpRow], OpRow] = lambda row: row,
) -> tuple[list[OpRow], float]:
    """Returns the rows that bring `rows` up to the step's time, and the whole time of the traffic between replicas.

    `assumed` applies a what-if to the replicas' rows.
    """
    layout, micro_batches, stages = plan.rank.parallelism, plan.mode.micro_batches, stages_of(plan)
    linked, work = links.has_links(card.key, layout.gpus), [(row.block, row.phase, row.ms) for row in rows]
    times, exposed, traffic_ms = [], [], 0.0
    for stage in stages:
        compute = [replace(row, ms=row.ms * stage.over_mean(row.block)) for row in rows if not row.collective]
        own, all_ms = (
            replicas.replica_rows(plan, card, compute, inter_node_bytes_per_s, stage.shares) if linked else ([], 0.0)
        )
        exposed.append(own := list(map(assumed, own)))
        time, traffic_ms = stage.time(work, micro_batches), traffic_ms + all_ms / len(stages)
        times.append(time._replace(tail=time.tail + sum(row.ms for row in own)))
    added = [_mean(column) for column in zip(*exposed, strict=True)]
    unhindered_ms = schedule_time(times, micro_batches)
    idle_ms = max(0.0, unhindered_ms - sum(row.ms for row in (*rows, *added)))
    source = max((row for row in rows if not row.collective), key=lambda row: row.ms).source
    added.append(OpRow("bubble", PIPELINE, "1f1b", PIPELINE, 1, idle_ms, source, collective=True))
    if linked:
        tokens = sum(plan.seqlens) / layout.cp / (layout.tp if layout.sequence_parallel else 1)
        size_bytes = tokens * plan.rank.config.hidden_sizes[0] * BF16
        sends = links.sends_ms(card.key, layout, size_bytes, inter_node_bytes_per_s)
        calls, delay_ms = (
            round(2 * micro_batches * len(sends) / len(stages)),
            schedule_time(times, micro_batches, sends),
        )
        added.append(
            OpRow(
                "send", PIPELINE, links.NCCL, PIPELINE, calls, delay_ms - unhindered_ms, "extrapolated", collective=True
            )
        )
    return added, traffic_ms


def _mean(rows: Sequence[OpRow]) -> OpRow:
    calls, ms = round(sum(row.calls for row in rows) / len(rows)), sum(row.ms for row in rows) / len(rows)
    return replace(rows[0], calls=calls, ms=ms, source=least_sure(row.source for row in rows))
