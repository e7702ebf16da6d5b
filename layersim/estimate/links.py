"""The time of a collective, from the user's own link table or from those shipped for one NVLink node."""

import csv
import math
from bisect import bisect_left
from functools import cache
from pathlib import Path

from layersim.estimate import own_links
from layersim.spec.errors import LayersimError
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.results.step import RowSource

FOLDER = Path(__file__).parent / "data" / "links"
NODE_RANKS = 8
CROSSINGS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
NCCL = "nccl"
"""It runs every collective, except that an inference engine has an all-reduce of its own."""

Curve = list[tuple[float, float]]


@cache
def _curves(gpu: str, all_reduce: str = NCCL) -> dict[tuple[str, int], Curve]:
    curves: dict[tuple[str, int], Curve] = {}
    if (path := FOLDER / f"{gpu}.csv").is_file():
        for row in csv.DictReader(path.read_text().splitlines()):
            if row["library"] == (all_reduce if row["collective"] == "all_reduce" else NCCL):
                point = float(row["bytes"]), float(row["microseconds"]) / 1e3
                curves.setdefault((row["collective"], int(row["ranks"])), []).append(point)
    return {key: sorted(curve) for key, curve in curves.items()}


def has_links(gpu: str, ranks: int = 2) -> bool:
    """The user's table alone says nothing about more ranks than it was measured on."""
    return bool(_curves(gpu)) or any(size >= ranks for size in own_links.groups(gpu))


def _table_ranks(gpu: str, ranks: int) -> int:
    """The group size to look up: the very one, or else the next larger within a node."""
    if ranks in (own := own_links.groups(gpu)):
        return ranks
    return min(size for size in (*own, *(n for _, n in _curves(gpu))) if size >= min(ranks, NODE_RANKS))


def _own_group(gpu: str, ranks: int) -> own_links.Group | None:
    return own_links.groups(gpu).get(_table_ranks(gpu, ranks))


def _together(gpu: str, layout: Parallelism) -> int:
    """How many replicas a table covers. A node holds as many whole ones as it can."""
    tp, replicas = layout.tp, layout.dp
    return replicas if tp == 1 and replicas in own_links.groups(gpu) else max(1, min(replicas, NODE_RANKS // tp))


def library_of(gpu: str, collective: str, ranks: int, all_reduce: str) -> str:
    own = _own_group(gpu, ranks)
    return own.library if own else all_reduce if collective == "all_reduce" else NCCL


def own_table_notes(gpu: str, layout: Parallelism) -> list[str]:
    used = (_own_group(gpu, ranks) for ranks in (layout.tp, _together(gpu, layout)) if ranks > 1)
    return [
        f"communication is from your own link table ({group.library} among {group.ranks} ranks on {group.nodes} "
        f"node{'s' * (group.nodes > 1)}, measured on {group.measured_at[:10]})"
        for group in used
        if group
    ]


def check_group(gpu: str, layout: Parallelism, inter_node_bytes_per_s: float | None) -> None:
    ranks, replicas, total = layout.tp, layout.dp, layout.gpus
    measured = total in (ranks, replicas) and total in own_links.groups(gpu)
    if total > NODE_RANKS and has_links(gpu, total) and not measured and inter_node_bytes_per_s is None:
        asked = f"--tp {ranks}" + (f" with --dp {replicas}" if replicas > 1 else "")
        raise LayersimError(
            f"{asked} spans more than one node of {NODE_RANKS} GPUs, and the link tables cover one; "
            "state each GPU's network rate in GB/s, as --inter-node-bandwidth 50 for 400 Gb/s"
        )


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
    ms = _along(curve, size_bytes)
    if ranks > table_ranks:
        assert inter_node_bytes_per_s
        # Within each node, then between nodes with every GPU carrying an eighth over its own network card.
        nodes = math.ceil(ranks / NODE_RANKS)
        ms += CROSSINGS[collective] * (nodes - 1) / nodes * size_bytes / NODE_RANKS / inter_node_bytes_per_s * 1e3
    return ms, "interpolated" if ranks == table_ranks and size_bytes <= curve[-1][0] else "extrapolated"


def replicas_ms(
    gpu: str, collective: str, layout: Parallelism, size_bytes: float, inter_node_bytes_per_s: float | None
) -> tuple[float, RowSource]:
    """Among the same rank of each replica."""
    replicas, together = layout.dp, _together(gpu, layout)
    inside = collective_ms(gpu, collective, together, size_bytes, all_reduce=NCCL) if together > 1 else None
    if inside and together == replicas:
        return inside
    assert inter_node_bytes_per_s
    nodes = math.ceil(replicas / together)
    between_s = CROSSINGS[collective] * (nodes - 1) / nodes * size_bytes / together / inter_node_bytes_per_s
    return (inside[0] if inside else 0.0) + between_s * 1e3, "extrapolated"


def _along(curve: Curve, size_bytes: float) -> float:
    """Below the table only latency counts, and above it only bandwidth."""
    if size_bytes <= curve[0][0]:
        return curve[0][1]
    if size_bytes >= curve[-1][0]:
        return curve[-1][1] * size_bytes / curve[-1][0]
    above = bisect_left(curve, (size_bytes,))
    (low_bytes, low_ms), (high_bytes, high_ms) = curve[above - 1], curve[above]
    return low_ms + (high_ms - low_ms) * (size_bytes - low_bytes) / (high_bytes - low_bytes)
