"""What these collectives share. A rank that runs alone gets stand-ins for their results, which launch no kernel."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from layersim.ops.base import as_tuple, empty, on_meta
from layersim.ops.collectives import Collective
from layersim.spec.calls import Shape

GRADIENT_STD = 1e-4
DRAWN_AT_ONCE = 2**26


@dataclass(eq=False)
class Peers:
    """The ranks of one collective."""

    ranks: int
    index: int
    stride: int = 1
    """How far apart they lie."""
    _prepared: dict[Hashable, Any] = field(default_factory=dict)

    def prepared(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """All layers share what is built here."""
        if key not in self._prepared:
            self._prepared[key] = build()
        return self._prepared[key]

    def random(self, like: Tensor, device: torch.device, std: float = 1.0) -> Tensor:
        """Values of the other ranks. Zeros would draw less power."""

        def draw() -> Tensor:
            values = torch.empty(like.shape, dtype=like.dtype, device=device)
            generator = torch.Generator(device).manual_seed(len(self._prepared))
            for part in values.view(-1).split(DRAWN_AT_ONCE):
                part.copy_(torch.randn(len(part), generator=generator, device=device) * std)
            return values

        return self.prepared((like.shape, like.dtype, std), draw)


def row_bytes(*tensors: Tensor | None) -> int:
    return sum(x.shape[1:].numel() * x.element_size() for x in tensors if x is not None)


def first_of(x: Tensor, like: Tensor) -> Tensor:
    """As many of x's values as `like` has, in its size."""
    return x.reshape(-1).narrow(0, 0, like.numel()).view(like.shape)


class Exchange(Collective):
    """The last argument has the `peers`. A shape's tokens are one rank's rows, and `bytes` is the larger buffer."""

    mirror: ClassVar[str] = "scatter_rows"
    """The collective that takes the gradients back."""

    def reference(self, *args: Any) -> Any:
        sizes = as_tuple(self.outputs(*map(on_meta, args)))
        results = _StandIn.apply(self, sizes, *args)
        return results if len(results) > 1 else results[0]

    def stand_ins(self, sizes: tuple[Any, ...], *args: Any) -> tuple[Tensor | None, ...]:
        """`sizes` are the results on the meta device."""
        return tuple(size if size is None else args[-1].peers.random(size, args[0].device) for size in sizes)

    def among(self, peers: Peers, rows: int, size_bytes: int, **more: int) -> Shape:
        return Shape.of(rows, (), (), row_bytes=size_bytes, ranks=peers.ranks, stride=peers.stride, **more)

    def bytes(self, shape: Shape) -> float:
        return shape["ranks"] * shape.tokens * shape["row_bytes"]

    def backward(self, shape: Shape) -> tuple[tuple[str, Shape], ...]:
        return ((self.mirror, shape),)


class _StandIn(torch.autograd.Function):
    """The calls before it get gradients, so that their backward passes run."""

    @staticmethod
    def forward(ctx: Any, op: Exchange, sizes: tuple[Any, ...], *args: Any) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.peers, ctx.device = args[-1].peers, args[0].device
        ctx.sizes = [on_meta(arg) if isinstance(arg, Tensor) else None for arg in args]
        return tuple(each if each is None else each.detach() for each in op.stand_ins(sizes, *args))

    @staticmethod
    def backward(ctx: Any, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.sizes, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(ctx.peers.random(size, ctx.device, GRADIENT_STD) if own else None for size, own in pairs)


@dataclass
class TokenShares:
    """The TP ranks, as they share a pass's tokens."""

    peers: Peers
    tokens: int = 0
    """Those of the pass that is under way. The shares are padded to one size."""

    @property
    def own(self) -> int:
        return -(-self.tokens // self.peers.ranks)


class GatherRows(Exchange):
    """Every rank's share x of the tokens, end to end and without the padding."""

    name, variant_of = "gather_rows", "all_gather"

    def outputs(self, x: Tensor, shares: TokenShares) -> Tensor:
        return empty(x, shares.tokens, x.shape[1])

    def shape(self, x: Tensor, shares: TokenShares) -> Shape:
        return self.among(shares.peers, shares.own, row_bytes(x))


class ScatterRows(Exchange):
    """This rank's share of the tokens, of the sum of every rank's x [tokens, width]."""

    name, variant_of, mirror = "scatter_rows", "reduce_scatter", "gather_rows"
    shape = GatherRows.shape

    def outputs(self, x: Tensor, shares: TokenShares) -> Tensor:
        return empty(x, shares.own, x.shape[1])

    def stand_ins(self, sizes: tuple[Any, ...], *args: Any) -> tuple[Tensor | None, ...]:
        return (first_of(args[0], sizes[0]),)
