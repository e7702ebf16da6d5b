"""Context parallelism: a rank's parts of the sequences, and what they need from the other parts."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import empty
from layersim.ops.batch import Batch, Layout
from layersim.ops.exchanges.base import Exchange, Peers, row_bytes
from layersim.spec.calls import Shape
from layersim.spec.request.workload import Piece


def own_parts(index: int, ranks: int) -> tuple[int, int]:
    """A rank's two of a sequence's 2 x `ranks` parts. An early and a late one give all ranks the same attention."""
    return index, 2 * ranks - 1 - index


class SplitBatch(Batch):
    """Its pieces are the rank's two parts of each sequence, and its layout is that of the whole sequences."""

    def __init__(self, seqlens: tuple[int, ...], peers: Peers, stored: Layout, device: torch.device) -> None:
        """`stored` is the layout of the rank's own caches."""
        sizes = [length // (2 * peers.ranks) for length in seqlens]
        parts = own_parts(peers.index, peers.ranks)
        pieces = tuple(Piece(number, part * size, size) for number, size in enumerate(sizes) for part in parts)
        super().__init__(pieces, Layout(seqlens), device)
        self.peers, self.cached = peers, stored.kv_rows > 0
        self.stored = Batch(tuple(Piece(number, 0, 2 * size) for number, size in enumerate(sizes)), stored, device)
        """The same rows, as the rank's caches hold them."""

    @cached_property
    def apart(self) -> Batch:
        """The same rows, with each part as a sequence that has a state slot of its own."""
        pieces = tuple(Piece(number, piece.prefix, piece.length) for number, piece in enumerate(self.pieces))
        return Batch(pieces, Layout(self.kv_lengths), self.device)


class GatherKeys(Exchange):
    """A cache of the whole sequences, in `batch.layout` and like the rank's own, of every rank's k and v."""

    name, variant_of = "gather_keys", "all_gather"

    def outputs(self, k: Tensor, v: Tensor, cache: Tensor, batch: SplitBatch) -> Tensor:
        return empty(cache, batch.layout.kv_rows, *cache.shape[1:])

    def shape(self, k: Tensor, v: Tensor, cache: Tensor, batch: SplitBatch) -> Shape:
        return self.among(batch.peers, len(k), row_bytes(cache))


class Halo(Exchange):
    """The `past` rows of x [tokens, channels] before each part, or zeros, as a conv's cache for `batch.apart`."""

    name, variant_of = "halo", "all_gather"

    def outputs(self, x: Tensor, past: int, batch: SplitBatch) -> Tensor:
        return empty(x, 1 + batch.sequences, past, x.shape[1])

    def shape(self, x: Tensor, past: int, batch: SplitBatch) -> Shape:
        return self.among(batch.peers, batch.sequences * past, row_bytes(x))


class HandOver(Exchange):
    """The state at the start of each part, and each sequence's last state.

    A part takes a state S to S @ transition + end. ends are fp32 [parts, heads, value_dim, key_dim], and transitions
    [parts, heads, key_dim, key_dim]. Every rank gets all of them, and chains those before its own parts.
    """

    name, variant_of = "hand_over", "all_gather"

    def outputs(self, *args: Any) -> tuple[Tensor, Tensor]:
        ends, _, batch = args
        return empty(ends), empty(ends, batch.stored.sequences, *ends.shape[1:])

    def shape(self, *args: Any) -> Shape:
        ends, transitions, batch = args
        return self.among(batch.peers, len(ends), row_bytes(ends, transitions))
