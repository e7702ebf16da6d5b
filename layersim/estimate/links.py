"""The time of a collective, from tables measured on one NVLink node."""

import csv
import math
from bisect import bisect_left
from functools import cache
from pathlib import Path

from layersim.spec.errors import LayersimError
from layersim.spec.result import RowSource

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


def has_links(gpu: str) -> bool:
    return bool(_curves(gpu))


def check_group(gpu: str, ranks: int, inter_node_bytes_per_s: float | None, replicas: int = 1) -> None:
    if has_links(gpu) and ranks * replicas > NODE_RANKS and inter_node_bytes_per_s is None:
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
    curves = _curves(gpu, training)
    table_ranks = min((n for name, n in curves if name == collective and n >= ranks), default=NODE_RANKS)
    curve = curves[collective, table_ranks]
    ms = _along(curve, size_bytes)
    if ranks > NODE_RANKS:
        assert inter_node_bytes_per_s
        # Within each node, then between nodes with every GPU carrying an eighth over its own network card.
        nodes = math.ceil(ranks / NODE_RANKS)
        ms += CROSSINGS[collective] * (nodes - 1) / nodes * size_bytes / NODE_RANKS / inter_node_bytes_per_s * 1e3
    return ms, "interpolated" if ranks == table_ranks and size_bytes <= curve[-1][0] else "extrapolated"


def replicas_ms(
    gpu: str, collective: str, replicas: int, tp: int, size_bytes: float, inter_node_bytes_per_s: float | None
) -> tuple[float, RowSource]:
    """Among the same rank of each replica. A node holds as many whole replicas as it can."""
    together = max(1, min(replicas, NODE_RANKS // tp))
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
