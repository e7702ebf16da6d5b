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
PADDING = -1
"""The `sequence` of a piece that only pads a batch."""


class Layout:
    """Where each sequence of a step lives in the caches: its state slots, and consecutive KV pages."""

    def __init__(self, seqlens: tuple[int, ...], cached: bool = True, drafts: int = 0) -> None:
        """With `drafts`, a sequence has a further state slot for each draft token."""
        self.seqlens, self.drafts, self.longest = seqlens, drafts, max(seqlens)
        padded = (-(-length // PAGE_TOKENS) * PAGE_TOKENS for length in seqlens)
        *self.kv_starts, self.used_kv_rows = accumulate(padded, initial=0)
        # The last page takes the keys of padding rows. Slots count from 1, since vLLM's kernels skip slot 0.
        self.kv_rows, self.state_slots = self.used_kv_rows + PAGE_TOKENS, len(seqlens) * (1 + drafts) + 1
        if not cached:
            self.used_kv_rows = self.kv_rows = self.state_slots = 0

    def shared_by(self, ranks: int) -> "Layout":
        """The layout of one of the ranks that share each sequence's tokens. `longest` stays the whole sequence's."""
        if ranks == 1:
            return self
        own = Layout(tuple(length // ranks for length in self.seqlens), self.kv_rows > 0)
        own.longest = self.longest
        return own

    def first_slot(self, sequence: int) -> int:
        return 1 + sequence * (1 + self.drafts)


class Batch:
    """Tables are built on first use and then reused, because fla, flash_qla and vLLM cache by identity."""

    decodes = False

    def __init__(self, pieces: tuple[Piece, ...], layout: Layout, device: torch.device) -> None:
        self.pieces, self.layout, self.device = pieces, layout, device
        self.sequences = len(pieces)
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
        """Views [tokens, ...] as [rows, length, ...]: a row for each sequence, or one row if their lengths differ."""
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
        return self._table((self.layout.first_slot(piece.sequence) for piece in self.pieces), torch.int32)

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

    @cached_property
    def used_kv_lengths(self) -> Tensor:
        """int32 [sequences]: each sequence's tokens in the KV cache, the new ones included."""
        return self._table(self.kv_lengths, torch.int32)

    @cached_property
    def page_table(self) -> Tensor:
        """int32 [sequences, pages]: each sequence's pages of `PAGE_TOKENS` rows. Entries past its end are arbitrary."""
        first = torch.tensor([self.kv_start(piece) // PAGE_TOKENS for piece in self.pieces])
        pages = first[:, None] + torch.arange(-(-max(self.kv_lengths) // PAGE_TOKENS))
        return pages.clamp(max=self.layout.kv_rows // PAGE_TOKENS - 1).to(self.device, torch.int32)

    def kv_start(self, piece: Piece) -> int:
        return self.layout.kv_starts[piece.sequence]

    def _table(self, values: Iterable[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self.device)

    def _ranges(self, starts: Iterable[int], lengths: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(sum(lengths), dtype=torch.int64, device=self.device)
        ranges = [torch.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        return torch.cat(ranges).to(self.device)


class DecodeBatch(Batch):
    """A decode step, in which every sequence adds `width` tokens: one, and its drafts.

    The first `sequences` of `pieces` are real. The others pad the batch to the size of a CUDA graph, and the tables
    have entries for them too: state slot 0, and one shared page of the KV cache.
    """

    decodes = True

    def __init__(
        self,
        pieces: tuple[Piece, ...],
        layout: Layout,
        device: torch.device,
        padding: int = 0,
        accepted: tuple[int, ...] = (),
    ) -> None:
        """`padding` counts sequences. `accepted` has the tokens that each sequence kept from its last step."""
        self.width = pieces[0].length
        super().__init__((*pieces, *[Piece(PADDING, 0, self.width)] * padding), layout, device)
        self.sequences, self.real_tokens = len(pieces), len(pieces) * self.width
        self._accepted = (*accepted, *[1] * (len(self.pieces) - len(accepted)))

    @cached_property
    def slots(self) -> Tensor:
        """int32 [sequences + padding]: each sequence's first state slot."""
        return self.token_slots[:, 0].contiguous()

    @cached_property
    def token_slots(self) -> Tensor:
        """int32 [sequences + padding, width]: the slot that takes the state after each token."""
        firsts = (self.layout.first_slot(piece.sequence) for piece in self.pieces[: self.sequences])
        slots = [first + token for first in firsts for token in range(self.width)]
        return self._table([*slots, *[0] * (self.tokens - len(slots))], torch.int32).view(-1, self.width)

    @cached_property
    def accepted(self) -> Tensor:
        """int32 [sequences + padding]: the tokens kept from the last step, from 1 to `width`."""
        return self._table(self._accepted, torch.int32)

    @cached_property
    def start_slots(self) -> Tensor:
        """int32 [sequences + padding]: the slot with the state after the last accepted token."""
        return self.token_slots.gather(1, self.accepted[:, None].long() - 1)[:, 0]

    @cached_property
    def last_rows(self) -> Tensor:
        return self._table(range(self.width - 1, self.real_tokens, self.width), torch.int64)

    def kv_start(self, piece: Piece) -> int:
        return self.layout.used_kv_rows if piece.sequence == PADDING else super().kv_start(piece)
