"""The sequences of one forward pass, packed end to end."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from layersim.spec.request.workload import Piece

T = TypeVar("T")

PAGE_TOKENS = 16


class Layout:
    """Where each sequence of a step lives in the caches: one state slot, and consecutive KV pages."""

    def __init__(self, seqlens: tuple[int, ...], cached: bool = True) -> None:
        self.seqlens = seqlens
        padded = (-(-length // PAGE_TOKENS) * PAGE_TOKENS for length in seqlens)
        *self.kv_starts, self.kv_rows = accumulate(padded, initial=0)
        # Slots count from 1: vLLM's kernels read slot 0 as "skip this sequence".
        self.state_slots = len(seqlens) + 1
        if not cached:
            self.kv_rows = self.state_slots = 0


class Batch:
    """Tables are built on first use and then reused, because fla, flash_qla and vLLM cache by identity."""

    def __init__(self, pieces: tuple[Piece, ...], layout: Layout, device: torch.device) -> None:
        self.pieces, self.layout, self.device = pieces, layout, device
        self.lengths = tuple(piece.length for piece in pieces)
        self.prefixes = tuple(piece.prefix for piece in pieces)
        self.kv_lengths = tuple(piece.prefix + piece.length for piece in pieces)
        self.offsets = tuple(accumulate(self.lengths, initial=0))
        self.tokens, self.is_ragged = self.offsets[-1], len(set(self.lengths)) > 1
        self._memo: dict[Hashable, Any] = {}

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keeps what an engine prepares once for all layers, such as a plan, out of the timed calls."""
        if key not in self._memo:
            self._memo[key] = build()
        return self._memo[key]

    def spans(self) -> Iterable[tuple[Piece, slice]]:
        """Each sequence with its rows of the packed tensors."""
        return zip(self.pieces, map(slice, self.offsets, self.offsets[1:]), strict=True)

    def in_rows(self, x: Tensor) -> Tensor:
        """[tokens, ...] as [rows, length, ...]. Sequences of one length are a row each, and others share one row."""
        return x.unflatten(0, (1 if self.is_ragged else len(self.lengths), -1))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """int32 [sequences + 1]: where each sequence's new tokens start."""
        return self._table(self.offsets, torch.int32)

    @cached_property
    def cu_kv_lengths(self) -> Tensor:
        """int32 [sequences + 1]: as `cu_seqlens`, with the prefixes."""
        return self._table(accumulate(self.kv_lengths, initial=0), torch.int32)

    @cached_property
    def slots(self) -> Tensor:
        """int32 [sequences]: rows of the state caches."""
        return self._table((piece.sequence + 1 for piece in self.pieces), torch.int32)

    @cached_property
    def continues(self) -> Tensor:
        """bool [sequences]: whether an earlier chunk left a state."""
        return self._table((prefix > 0 for prefix in self.prefixes), torch.bool)

    @cached_property
    def last_rows(self) -> Tensor:
        """int64 [sequences]: the row of each sequence's last token."""
        return self._table((end - 1 for end in self.offsets[1:]), torch.int64)

    @cached_property
    def positions(self) -> Tensor:
        """int64 [tokens]: each token's place in its sequence."""
        return self._ranges(self.prefixes, self.lengths)

    @cached_property
    def new_kv_rows(self) -> Tensor:
        """int64 [tokens]: each token's row of the KV cache."""
        return self._ranges([self.kv_start(piece) + piece.prefix for piece in self.pieces], self.lengths)

    @cached_property
    def all_kv_rows(self) -> Tensor:
        """int64: the rows of the KV cache that hold these sequences, prefixes included."""
        return self._ranges([self.kv_start(piece) for piece in self.pieces], self.kv_lengths)

    def kv_start(self, piece: Piece) -> int:
        return self.layout.kv_starts[piece.sequence]

    def _table(self, values: Iterable[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self.device)

    def _ranges(self, starts: Iterable[int], lengths: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(sum(lengths), dtype=torch.int64, device=self.device)
        ranges = [torch.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        return torch.cat(ranges).to(self.device)
