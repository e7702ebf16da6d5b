"""Runs the exchanges of `ops/exchanges/` between real ranks, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from layersim.measure.ranks import group
from layersim.measure.ranks.group import Collective, Communicate
from layersim.ops.exchanges.base import Peers, TokenShares
from layersim.ops.exchanges.context import SplitBatch, own_parts
from layersim.ops.exchanges.experts import Delivery
from layersim.ops.fp8.quantize import E4M3, column_major, to_e4m3


class Exchanges:
    """Each public method is the op of its name. Every rank builds the same graph, so their backward passes match."""

    def __init__(self, in_backward: Callable[[Collective], Collective]) -> None:
        """`in_backward` wraps each collective of the backward pass."""
        self._in_backward = in_backward

    def gather_rows(self, x: Tensor, shares: TokenShares) -> Tensor:
        return self._gathered(x, shares.peers)[: shares.tokens]

    def scatter_rows(self, x: Tensor, shares: TokenShares) -> Tensor:
        padding = -len(x) % shares.peers.ranks
        return self._scattered(F.pad(x, (0, 0, 0, padding)) if padding else x, shares.peers)

    def dispatch(self, *args: Any) -> tuple[Tensor | None, ...]:
        *tensors, delivery = args
        x, scales, *routing = (x if x is None else self._gathered(_as_bytes(x), delivery.peers) for x in tensors)
        return _like(x, args[0]), scales if scales is None else column_major(scales), *routing

    def combine(self, x: Tensor, delivery: Delivery) -> Tensor:
        return self._scattered(x, delivery.peers)[:, None]

    def dispatch_deepep(self, *args: Any) -> tuple[Tensor | None, ...]:
        """An all-to-all moves the rows that DeepEP would. A further row of no weight keeps a rank from having none."""
        x, scales, weights, ids, delivery = args
        peers, held = delivery.peers, delivery.experts // delivery.peers.ranks
        targets, order = (ids.flatten() // held).sort(stable=True)
        tokens = order // delivery.top_k
        # The choices for which a row travels. Those that follow one, of the same token and rank, use its row.
        travels = torch.ones_like(order, dtype=torch.bool)
        if not delivery.low_latency:
            travels[1:] = (targets[1:] != targets[:-1]) | (tokens[1:] != tokens[:-1])
        sent = torch.stack([own.bincount(minlength=peers.ranks) for own in (targets, targets[travels])], dim=1)
        received = _all_to_all(sent, peers, [1] * peers.ranks, [1] * peers.ranks)
        choices, rows = ((sent[:, kind].tolist(), received[:, kind].tolist()) for kind in (0, 1))
        table = self._swapped(torch.stack([ids.flatten()[order] % held, travels.int()], dim=1), peers, *choices)
        places = table[:, 1].cumsum(0) - 1

        def delivered(values: Tensor) -> Tensor:
            return _one_more(self._swapped(_as_bytes(values)[tokens[travels]], peers, *rows)[places])

        def way_back(out: Tensor, swapped: Callable[..., Tensor]) -> Tensor:
            sums = out.new_zeros(sum(rows[1]), out.shape[2]).index_add(0, places, out[:-1, 0])
            back = swapped(sums, peers, *reversed(rows))
            return (
                back.new_zeros(ids.numel(), back.shape[1]).index_copy(0, order[travels], back).unflatten(0, ids.shape)
            )

        delivery.way_back = way_back
        own_weights = _one_more(self._swapped(weights.flatten()[order, None], peers, *choices))
        own_scales = None if scales is None else column_major(delivered(scales))
        return _like(delivered(x), x), own_scales, own_weights, _one_more(table[:, :1])

    def combine_deepep(self, x: Tensor, delivery: Delivery) -> Tensor:
        assert delivery.way_back
        return delivery.way_back(x, self._swapped)

    def gather_keys(self, k: Tensor, v: Tensor, cache: Tensor, batch: SplitBatch) -> Tensor:
        def places() -> Tensor:
            everyone = (Peers(batch.peers.ranks, index) for index in range(batch.peers.ranks))
            batches = (SplitBatch(batch.layout.seqlens, each, batch.stored.layout, k.device) for each in everyone)
            return torch.cat([each.new_kv_rows for each in batches])

        own = torch.cat([k, v], dim=-1)
        rows = self._gathered(_as_bytes(to_e4m3(own)) if cache.dtype == E4M3 else own, batch.peers)
        whole = rows.new_zeros(batch.layout.kv_rows, *rows.shape[1:])
        return _like(whole.index_copy_(0, batch.memo("gathered rows", places), rows), cache)

    def halo(self, x: Tensor, past: int, batch: SplitBatch) -> Tensor:
        tails = self._in_order(torch.stack([x[rows][-past:] for _, rows in batch.spans()]), batch)
        own = _own(torch.cat([torch.zeros_like(tails[:1]), tails[:-1]]), batch)
        return torch.cat([torch.zeros_like(own[:1]), own])

    def hand_over(self, ends: Tensor, transitions: Tensor, batch: SplitBatch) -> tuple[Tensor, Tensor]:
        states = [torch.zeros_like(ends[::2])]
        for part in self._in_order(torch.cat([ends, transitions], dim=2), batch):
            end, transition = part.split([ends.shape[2], transitions.shape[2]], dim=2)
            states.append(states[-1] @ transition + end)
        return _own(torch.stack(states), batch), states[-1]

    def _in_order(self, x: Tensor, batch: SplitBatch) -> Tensor:
        """Gathers x [pieces, ...] as [parts, sequences, ...]."""
        early, late = self._gathered(x, batch.peers).unflatten(0, (batch.peers.ranks, -1, 2)).unbind(2)
        return torch.cat([early, late.flip(0)])

    def _gathered(self, x: Tensor, peers: Peers) -> Tensor:
        return self._both_ways(x, partial(_all_gather, peers=peers), partial(_reduce_scatter, peers=peers))

    def _scattered(self, x: Tensor, peers: Peers) -> Tensor:
        return self._both_ways(x, partial(_reduce_scatter, peers=peers), partial(_all_gather, peers=peers))

    def _swapped(self, x: Tensor, peers: Peers, sent: list[int], received: list[int]) -> Tensor:
        there, back = (
            partial(_all_to_all, peers=peers, sent=a, received=b) for a, b in ((sent, received), (received, sent))
        )
        return self._both_ways(x, there, back)

    def _both_ways(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return Communicate.apply(x, forward, self._in_backward(backward))


def _all_gather(x: Tensor, peers: Peers) -> Tensor:
    whole = x.new_empty(peers.ranks * len(x), *x.shape[1:])
    group.all_gather(whole, x.contiguous(), group=group.members(peers.ranks, peers.stride))
    return whole


def _reduce_scatter(x: Tensor, peers: Peers) -> Tensor:
    own = x.new_empty(len(x) // peers.ranks, *x.shape[1:])
    group.reduce_scatter(own, x.contiguous(), group=group.members(peers.ranks, peers.stride))
    return own


def _all_to_all(x: Tensor, peers: Peers, sent: list[int], received: list[int]) -> Tensor:
    rows = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(rows, x.contiguous(), received, sent, group=group.members(peers.ranks, peers.stride))
    return rows


def _own(parts: Tensor, batch: SplitBatch) -> Tensor:
    """This rank's pieces of [parts, sequences, ...]."""
    return torch.stack([parts[at] for at in own_parts(batch.peers.index, batch.peers.ranks)], dim=1).flatten(0, 1)


def _one_more(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, 1))


def _as_bytes(x: Tensor) -> Tensor:
    """gloo sends no FP8."""
    return x.view(torch.uint8) if x.dtype == E4M3 else x


def _like(x: Any, original: Tensor) -> Tensor:
    return x.view(E4M3) if original.dtype == E4M3 else x
