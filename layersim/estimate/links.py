"""The time of a collective, from the user's own link table or from those shipped for one NVLink node."""

import csv
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from layersim.estimate import own_links, ratios
from layersim.ops import COLLECTIVES
from layersim.ops.base import BF16
from layersim.spec.cards import REFERENCE_CARD, platform_of
from layersim.spec.datasheets import PROJECTED, ProjectedCard, network_bytes_per_s, projected_card
from layersim.spec.request.parallelism import GATHERED, Parallelism
from layersim.spec.results.step import RowSource

FOLDER = Path(__file__).parent / "data" / "links"
NCCL = "nccl"
"""NCCL runs every collective, except that an inference engine has its own all-reduce."""
REFERENCE_LINK_BYTES = 450e9
"""The reference card's NVLink rate in one direction."""

Curve = list[tuple[float, float]]


def _curves(gpu: str, all_reduce: str = NCCL) -> dict[tuple[str, int], Curve]:
    card = projected_card(gpu)
    return _projected_curves(card, all_reduce) if card else _shipped_curves(gpu, all_reduce)


def at_link_rate(ms: float, curve: Curve, card: ProjectedCard) -> float:
    """Scales a time on the reference card's curve: the latency stays, and the rest follows the link's rate."""
    latency_ms = min(ms, curve[0][1])
    return latency_ms + (ms - latency_ms) * REFERENCE_LINK_BYTES / card.link_bytes


@cache
def _projected_curves(card: ProjectedCard, all_reduce: str) -> dict[tuple[str, int], Curve]:
    def scaled(collective: str, ranks: int, curve: Curve) -> Iterator[tuple[float, float]]:
        kind = f"{all_reduce if collective == 'all_reduce' else NCCL}_{collective} {ranks}"
        for size_bytes, ms in curve:
            if card.key in PROJECTED and (ratio := ratios.look_up(card.key, kind, size_bytes / BF16)):
                yield size_bytes, ms * ratio.value
            else:
                yield size_bytes, at_link_rate(ms, curve, card)

    curves = _shipped_curves(REFERENCE_CARD, all_reduce) if card.link_bytes else {}
    return {key: list(scaled(*key, curve)) for key, curve in curves.items()}


@cache
def _shipped_curves(gpu: str, all_reduce: str) -> dict[tuple[str, int], Curve]:
    curves: dict[tuple[str, int], Curve] = {}
    if (path := FOLDER / f"{gpu}.csv").is_file():
        for row in csv.DictReader(path.read_text().splitlines()):
            if row["library"] == (all_reduce if row["collective"] == "all_reduce" else NCCL):
                point = float(row["bytes"]), float(row["microseconds"]) / 1e3
                curves.setdefault((row["collective"], int(row["ranks"])), []).append(point)
    return {key: sorted(curve) for key, curve in curves.items()}


def has_links(gpu: str, ranks: int = 2) -> bool:
    """Whether a table covers this many ranks. The user's table covers only as many as it was measured on."""
    return bool(_curves(gpu)) or any(size >= ranks for size in own_links.groups(gpu))


def _table_ranks(gpu: str, ranks: int) -> int:
    """The group size to look up: `ranks` if it was measured, or else the next larger size within a node."""
    if ranks in (own := own_links.groups(gpu)):
        return ranks
    least = min(ranks, platform_of(gpu).node_gpus)
    return min(size for size in (*own, *(n for _, n in _curves(gpu))) if size >= least)


def _own_group(gpu: str, ranks: int) -> own_links.Group | None:
    return own.get(_table_ranks(gpu, ranks)) if (own := own_links.groups(gpu)) else None


def _replicas_in_table(gpu: str, layout: Parallelism) -> int:
    """How many replicas a table covers. A node holds as many whole ones as it can.

    A pipeline stage can start in the middle of a node and end in the next. Its larger part then counts.
    """
    ranks, node_gpus = layout.tp * layout.dp, platform_of(gpu).node_gpus
    rooms = (node_gpus - stage * ranks % node_gpus for stage in range(layout.pp))
    if parts := [max(room, ranks - room) for room in rooms if room < ranks <= node_gpus]:
        return max(1, min(parts) // layout.tp)
    if layout.tp == 1 and layout.dp in own_links.groups(gpu):
        return layout.dp
    return max(1, min(layout.dp, node_gpus // layout.tp))


def library_of(gpu: str, collective: str, ranks: int, all_reduce: str) -> str:
    own = _own_group(gpu, ranks)
    return own.library if own else all_reduce if collective == "all_reduce" else NCCL


def _groups(layout: Parallelism) -> tuple[list[int], list[Parallelism]]:
    """The sizes of the groups of consecutive ranks, and plain layouts whose replicas are the other groups.

    The layout is a `linked` one.
    """
    apart = [Parallelism(layout.tp, dp=layout.cp), layout.copies(), layout.copies(routed=True)]
    return [layout.tp, layout.expert_ranks], apart


def own_table_notes(gpu: str, layout: Parallelism) -> list[str]:
    adjacent, apart = _groups(layout)
    sizes = dict.fromkeys((*adjacent, *(_replicas_in_table(gpu, each) for each in apart)))
    used = (_own_group(gpu, ranks) for ranks in sizes if ranks > 1)
    return [
        f"communication is from your own link table ({group.library} among {group.ranks} ranks on {group.nodes} "
        f"node{'s' * (group.nodes > 1)}, measured on {group.measured_at[:10]})"
        for group in used
        if group
    ]


def assumed_network(gpu: str, layout: Parallelism) -> list[str]:
    """Names the card's default network rate, if the layout has traffic that no table covers."""
    adjacent, apart = _groups(layout)
    in_tables = all(ranks <= _table_ranks(gpu, ranks) for ranks in adjacent)
    in_tables &= all(each.dp == _replicas_in_table(gpu, each) for each in apart)
    if layout.all2all not in (None, GATHERED):  # the user's table does not cover DeepEP
        in_tables &= layout.expert_ranks <= platform_of(gpu).node_gpus
    if in_tables and (layout.pp == 1 or layout.gpus <= platform_of(gpu).node_gpus):
        return []
    gb_s = network_bytes_per_s(gpu) / 1e9
    return [
        f"traffic between nodes of {platform_of(gpu).node_gpus} GPUs is assumed to run at {gb_s:g} GB/s for each GPU "
        f"({8 * gb_s:g} Gb/s), with no latency; give your own rate with --inter-node-bandwidth"
    ]


def collective_ms(
    gpu: str,
    collective: str,
    ranks: int,
    size_bytes: float,
    inter_node_bytes_per_s: float | None = None,
    all_reduce: str = "vllm",
) -> tuple[float, RowSource]:
    table_ranks, own = _table_ranks(gpu, ranks), _own_group(gpu, ranks)
    curve = sorted(own.curves[collective]) if own else _curves(gpu, all_reduce)[collective, table_ranks]
    ms = interpolated_ms(curve, size_bytes)
    if ranks > table_ranks:
        rate = inter_node_bytes_per_s or network_bytes_per_s(gpu)
        ms += _network_ms(collective, ranks, platform_of(gpu).node_gpus, size_bytes, rate)
    if ranks != table_ranks or size_bytes > curve[-1][0]:
        return ms, "extrapolated"
    return ms, "projected" if projected_card(gpu) and not own else "interpolated"


def group_ms(
    gpu: str,
    collective: str,
    ranks: int,
    stride: int,
    size_bytes: float,
    inter_node_bytes_per_s: float | None,
    all_reduce: str,
) -> tuple[float, RowSource]:
    """The time of a collective among ranks that lie `stride` apart."""
    if stride == 1:
        return collective_ms(gpu, collective, ranks, size_bytes, inter_node_bytes_per_s, all_reduce)
    return replicas_ms(gpu, collective, Parallelism(stride, dp=ranks), size_bytes, inter_node_bytes_per_s)


def replicas_ms(
    gpu: str, collective: str, layout: Parallelism, size_bytes: float, inter_node_bytes_per_s: float | None
) -> tuple[float, RowSource]:
    """The time of a collective among the ranks that have the same index in each replica."""
    replicas, together = layout.dp, _replicas_in_table(gpu, layout)
    inside = collective_ms(gpu, collective, together, size_bytes, all_reduce=NCCL) if together > 1 else None
    if inside and together == replicas:
        return inside
    rate = inter_node_bytes_per_s or network_bytes_per_s(gpu)
    between_ms = _network_ms(collective, replicas, together, size_bytes, rate)
    return (inside[0] if inside else 0.0) + between_ms, "extrapolated"


def sends_ms(gpu: str, layout: Parallelism, size_bytes: float, inter_node_bytes_per_s: float | None) -> list[float]:
    """The time in which each pipeline stage's ranks send a tensor to those of the next.

    No table has sends. In an all-gather between two ranks, each sends half of the result to the other.
    """
    inside_ms, _ = collective_ms(gpu, "all_gather", 2, 2 * size_bytes)
    between_ms = max(inside_ms, size_bytes / (inter_node_bytes_per_s or network_bytes_per_s(gpu)) * 1e3)
    ranks, node_gpus = layout.stage_ranks, platform_of(gpu).node_gpus
    together = (stage * ranks // node_gpus == ((stage + 2) * ranks - 1) // node_gpus for stage in range(layout.pp - 1))
    return [inside_ms if in_node else between_ms for in_node in together]


def _network_ms(collective: str, ranks: int, in_node: int, size_bytes: float, bytes_per_s: float) -> float:
    """The time between nodes. Each of a node's `in_node` ranks sends its share over its own network card."""
    nodes = math.ceil(ranks / in_node)
    return COLLECTIVES[collective].crossings * (nodes - 1) / nodes * size_bytes / in_node / bytes_per_s * 1e3


def interpolated_ms(curve: Curve, size_bytes: float) -> float:
    """Below the table only latency counts, and above it only bandwidth."""
    if size_bytes <= curve[0][0]:
        return curve[0][1]
    if size_bytes >= curve[-1][0]:
        return curve[-1][1] * size_bytes / curve[-1][0]
    above = bisect_left(curve, (size_bytes,))
    (low_bytes, low_ms), (high_bytes, high_ms) = curve[above - 1], curve[above]
    return low_ms + (high_ms - low_ms) * (size_bytes - low_bytes) / (high_bytes - low_bytes)
