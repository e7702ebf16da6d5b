"""What `show` and `backends` answer."""

from dataclasses import dataclass, field
from typing import Any

from layersim.spec.results.step import SCHEMA, plain


@dataclass(frozen=True)
class BlockSummary:
    name: str
    count: int
    sizes: dict[str, Any]
    """The block's sizes on this rank."""
    parameters: int
    """The parameters of all `count` blocks on this rank, each with the norm that follows it."""


@dataclass(frozen=True)
class ModelSummary:
    model: str
    description: str
    dtype: str
    hidden: int
    layers: int
    tp: int
    ep: bool
    seqlens: tuple[int, ...]
    parameters: int
    """The parameters of the whole model."""
    rank_parameters: int
    blocks: tuple[BlockSummary, ...]
    memory_gib: dict[str, float]
    """One rank's weights, state and KV cache."""
    stage_parameters: dict[str, int] = field(default_factory=dict)
    """For a robot model: each stage's network, without the adapters and the embedding around it."""

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}


@dataclass(frozen=True)
class BackendSummary:
    op: str
    backend: str
    version: str
    available: bool
    reason: str
    """Why it cannot run here, and how to install it."""
