"""The way of tokens to their experts' ranks and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from layersim.ops.base import FP32, empty
from layersim.ops.exchanges.base import Exchange, Peers, first_of, row_bytes
from layersim.ops.fp8.quantize import E4M3, column_major
from layersim.spec.calls import Shape

FP8_STD, FP8_SCALE = 64.0, 1 / 64


@dataclass
class Delivery:
    """One MoE block's exchange."""

    peers: Peers
    tokens: int
    top_k: int
    experts: int
    received: int
    """The rows that the busiest rank's experts get, if it runs alone."""
    routing: Callable[[], tuple[Tensor, Tensor | None]]
    """Gives the weights and the ids of those rows."""
    low_latency: bool = False
    way_back: Callable[..., Tensor] | None = None
    """A real dispatch leaves this for its combine."""


class Dispatch(Exchange):
    """Every rank's x [tokens, hidden], its FP8 scales if it has rows of them, and its routing, end to end.

    For experts that route by themselves, weights are the logits and ids is None.
    """

    name, table, mirror = "dispatch", "all_gather", "combine"

    def outputs(self, *args: Any) -> tuple[Tensor | None, ...]:
        *tensors, delivery = args
        return tuple(x if x is None else empty(x, delivery.received, x.shape[1]) for x in tensors)

    def shape(self, *args: Any) -> Shape:
        *tensors, delivery = args
        return self.among(delivery.peers, delivery.tokens, row_bytes(*tensors), top_k=delivery.top_k)

    def stand_ins(self, sizes: tuple[Any, ...], *args: Any) -> tuple[Tensor | None, ...]:
        x, scales, delivery = args[0], args[1], args[-1]
        peers, size = delivery.peers, sizes[1]
        if scales is not None:
            scales = peers.prepared(size.shape, lambda: column_major(args[1].new_full(size.shape, FP8_SCALE)))
        return peers.random(sizes[0], x.device, FP8_STD if x.dtype == E4M3 else 1.0), scales, *delivery.routing()

    def backward(self, shape: Shape) -> tuple[tuple[str, Shape], ...]:
        """The ids have no gradient."""
        dims = dict(shape.dims) | {"row_bytes": shape["row_bytes"] - shape["top_k"] * FP32}
        return ((self.mirror, replace(shape, dims=tuple(dims.items()))),)


class Combine(Exchange):
    """This rank's tokens of the sum of every rank's x [all ranks' tokens, hidden], as [tokens, 1, hidden]."""

    name, table, mirror = "combine", "reduce_scatter", "dispatch"

    def outputs(self, x: Tensor, delivery: Delivery) -> Tensor:
        return empty(x, delivery.tokens, 1, x.shape[-1])

    def shape(self, x: Tensor, delivery: Delivery) -> Shape:
        return self.among(delivery.peers, delivery.tokens, row_bytes(x), top_k=delivery.top_k)

    def stand_ins(self, sizes: tuple[Any, ...], *args: Any) -> tuple[Tensor | None, ...]:
        """The experts' own results, unless they are too few."""
        (x, delivery), [size] = args, sizes
        return (first_of(x, size) if x.numel() >= size.numel() else delivery.peers.random(size, x.device),)


def parts_reached(top_k: int, experts: int, parts: int) -> float:
    """The mean number of equal parts of the experts, such as ranks or nodes, in which a token chooses any."""
    elsewhere = experts - experts / parts
    return parts * (1 - math.prod(max(0.0, elsewhere - n) / (experts - n) for n in range(top_k)))


class DeepEp(Exchange):
    """A token goes once to each rank that it needs, or with `low_latency` once to each of its experts.

    `bytes` counts the rows that one rank sends, its own among them. The few bytes of their routing are left out.
    """

    def sent(self, delivery: Delivery, size_bytes: int) -> Shape:
        routing = {"top_k": delivery.top_k, "experts": delivery.experts, "low_latency": delivery.low_latency}
        return self.among(delivery.peers, delivery.tokens, size_bytes, **routing)

    def copies(self, shape: Shape, parts: int) -> float:
        return shape["top_k"] if shape["low_latency"] else parts_reached(shape["top_k"], shape["experts"], parts)

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * self.copies(shape, shape["ranks"]) * shape["row_bytes"]


class DeepEpDispatch(DeepEp):
    """As `dispatch`, but the results have a row for each choice of one of this rank's experts, from any rank.

    The weights and the ids are [rows, 1], and the ids count from this rank's first expert.
    """

    name, variant_of, mirror = "dispatch_deepep", "dispatch", "combine_deepep"
    stand_ins = Dispatch.stand_ins

    def outputs(self, *args: Any) -> tuple[Tensor | None, ...]:
        x, scales, weights, ids, delivery = args
        return Dispatch().outputs(x, scales, weights.narrow(1, 0, 1), ids.narrow(1, 0, 1), delivery)

    def shape(self, *args: Any) -> Shape:
        x, scales, _, _, delivery = args
        return self.sent(delivery, row_bytes(x, scales))


class DeepEpCombine(DeepEp):
    """Takes x [rows, 1, hidden] back to its tokens, as [tokens, top_k, hidden], which is still to be summed."""

    name, variant_of, mirror = "combine_deepep", "combine", "dispatch_deepep"
    stand_ins = Combine.stand_ins

    def outputs(self, x: Tensor, delivery: Delivery) -> Tensor:
        return empty(x, delivery.tokens, delivery.top_k, x.shape[-1])

    def shape(self, x: Tensor, delivery: Delivery) -> Shape:
        return self.sent(delivery, row_bytes(x))
