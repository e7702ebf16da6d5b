"""The time of a collective, from the user's own link table or from those shipped for one NVLink node."""

import csv
import math
from bisect import bisect_left
from functools import cache
from pathlib import Path

from layersim.estimate import own_links
from layersim.spec.errors import LayersimError
from layersim.spec.results.step import RowSource

FOLDER = Path(__file__).parent / "data" / "links"
NODE_RANKS = 8
LIBRARIES = {"all_reduce": "vllm", "all_gather": "nccl"}
"""Whose implementation an engine uses for each collective."""
CROSSINGS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}
TRAINING_LIBRARY = "nccl"

Curve = list[tuple[float, float]]


@cache
def _curves(gpu: str, training: bool = False) -> dict[tuple[str, int], Curve]:
    curves: dict[tuple[str, int], Curve] = {}
    if (path := FOLDER / f"{gpu}.csv").is_file():
        for row in csv.DictReader(path.read_text().splitlines()):
            if row["library"] == (TRAINING_LIBRARY if training else LIBRARIES.get(row["collective"])):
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


def _together(gpu: str, replicas: int, tp: int) -> int:
    """How many replicas a table covers. A node holds as many whole ones as it can."""
    return replicas if tp == 1 and replicas in own_links.groups(gpu) else max(1, min(replicas, NODE_RANKS // tp))


def library_of(gpu: str, collective: str, ranks: int, training: bool) -> str:
    own = _own_group(gpu, ranks)
    return own.library if own else TRAINING_LIBRARY if training else LIBRARIES[collective]


def own_table_notes(gpu: str, tp: int, replicas: int) -> list[str]:
    used = (_own_group(gpu, ranks) for ranks in (tp, _together(gpu, replicas, tp)) if ranks > 1)
    return [
        f"communication is from your own link table ({group.library} among {group.ranks} ranks on {group.nodes} "
        f"node{'s' * (group.nodes > 1)}, measured on {group.measured_at[:10]})"
        for group in used
        if group
    ]


def check_group(gpu: str, ranks: int, inter_node_bytes_per_s: float | None, replicas: int = 1) -> None:
    total = ranks * replicas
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
    training: bool = False,
) -> tuple[float, RowSource]:
    table_ranks, own = _table_ranks(gpu, ranks), _own_group(gpu, ranks)
    curve = sorted(own.curves[collective]) if own else _curves(gpu, training)[collective, table_ranks]
    ms = _along(curve, size_bytes)
    if ranks > table_ranks:
        assert inter_node_bytes_per_s
        # Within each node, then between nodes with every GPU carrying an eighth over its own network card.
        nodes = math.ceil(ranks / NODE_RANKS)
        ms += CROSSINGS[collective] * (nodes - 1) / nodes * size_bytes / NODE_RANKS / inter_node_bytes_per_s * 1e3
    return ms, "interpolated" if ranks == table_ranks and size_bytes <= curve[-1][0] else "extrapolated"


def replicas_ms(
    gpu: str, collective: str, replicas: int, tp: int, size_bytes: float, inter_node_bytes_per_s: float | None
) -> tuple[float, RowSource]:
    """Among the same rank of each replica."""
    together = _together(gpu, replicas, tp)
    inside = collective_ms(gpu, collective, together, size_bytes, training=True) if together > 1 else None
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
