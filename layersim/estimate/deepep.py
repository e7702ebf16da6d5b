"""The time of DeepEP's dispatch and combine, from the table that is shipped for one NVLink node."""

import csv
import math
from functools import cache

from layersim.estimate import links
from layersim.ops import COLLECTIVES
from layersim.ops.base import BF16, FP32
from layersim.ops.exchanges.experts import DeepEp
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import CARDS, REFERENCE_CARD, Card, platform_of
from layersim.spec.datasheets import network_bytes_per_s, projected_card
from layersim.spec.errors import LayersimError
from layersim.spec.models.precision import BLOCK
from layersim.spec.request.parallelism import GATHERED
from layersim.spec.results.step import RowSource

TABLE_RANKS = 8
LEAST_NVLINK_BYTES = 100e9
DISPATCHED_BYTES = {"sglang": 1 + FP32 / BLOCK, "vllm": BF16}
"""The bytes of a dispatched value in each engine's rows of the table."""

Sizes = tuple[int, int, int]
"""The bytes of a token's row, top_k and the experts."""


def mode_of(shape: Shape) -> str:
    return "low_latency" if shape["low_latency"] else "high_throughput"


def require_table(card: Card) -> None:
    projected = projected_card(card.key)
    if not (projected.link_bytes >= LEAST_NVLINK_BYTES if projected else card.key in CARDS):
        raise LayersimError(
            f"DeepEP is priced only for cards with NVLink, and not for {card.name}; use --all2all {GATHERED}"
        )


def call_ms(gpu: str, engine: str, call: Call, inter_node_bytes_per_s: float | None) -> tuple[float, RowSource]:
    """Looks the call's bytes up in the curve of the model whose tokens are the nearest in bytes."""
    op, shape, card = COLLECTIVES[call.op], call.shape, projected_card(gpu)
    assert isinstance(op, DeepEp)
    curves = _curves(REFERENCE_CARD if card else gpu, engine, mode_of(shape), call.op)
    own = shape["row_bytes"], shape["top_k"], shape["experts"]
    sizes = min(curves, key=lambda each: (abs(math.log(each[0] * each[1] / (own[0] * own[1]))), abs(each[2] - own[2])))
    curve, size_bytes = curves[sizes], op.bytes(shape)
    (low_bytes, low_ms), (high_bytes, high_ms) = curve[-2:]
    # The curves of the low-latency mode end where their latency still counts.
    slope = max((high_ms - low_ms) / (high_bytes - low_bytes), 1e3 / links.REFERENCE_LINK_BYTES)
    ms = links.interpolated_ms(curve, min(size_bytes, high_bytes)) + slope * max(0.0, size_bytes - high_bytes)
    ms = links.at_link_rate(ms, curve, card) if card else ms
    if (nodes := math.ceil(shape["ranks"] / platform_of(gpu).node_gpus)) > 1:
        sent_bytes = shape.tokens * op.copies(shape, nodes) * (nodes - 1) / nodes * shape["row_bytes"]
        ms += sent_bytes / (inter_node_bytes_per_s or network_bytes_per_s(gpu)) * 1e3
    if sizes != own or shape["ranks"] != TABLE_RANKS or size_bytes > high_bytes:
        return ms, "extrapolated"
    return ms, "projected" if card else "interpolated"


@cache
def _curves(gpu: str, engine: str, mode: str, op_name: str) -> dict[Sizes, links.Curve]:
    op, curves = COLLECTIVES[op_name], dict[Sizes, links.Curve]()
    value_bytes = DISPATCHED_BYTES[engine] if op.family == "dispatch" else BF16
    for row in csv.DictReader((links.FOLDER / "deepep.csv").read_text().splitlines()):
        if (row["gpu"], row["engine"], row["mode"]) == (gpu, engine, mode):
            hidden, top_k, experts = (int(row[name]) for name in ("hidden", "top_k", "experts"))
            dims = {"row_bytes": round(hidden * value_bytes), "top_k": top_k, "experts": experts}
            shape = Shape.of(int(row["tokens"]), (), (), ranks=TABLE_RANKS, low_latency=mode == "low_latency", **dims)
            point = op.bytes(shape), float(row[f"{op.family}_us"]) / 1e3
            curves.setdefault((dims["row_bytes"], top_k, experts), []).append(point)
    return {sizes: sorted(curve) for sizes, curve in curves.items()}
