"""What a block is built with: its rank, device and precision, and the runner that executes its ops."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from layersim.ops import COLLECTIVES, OPS, Op
from layersim.ops.exchanges.base import Peers, TokenShares
from layersim.spec.calls import Lane
from layersim.spec.models.config import ModelConfig
from layersim.spec.models.precision import BF16_PRECISION, Precision
from layersim.spec.request.parallelism import Rank
from layersim.spec.request.values import Values

A = TypeVar("A")
B = TypeVar("B")
Runner = Callable[[str, Op, tuple[Any, ...]], Any]
"""Executes a call of an op, given the calling block's name and the arguments."""

Reader = Literal["plain", "fp8", "both"]
"""The form in which a block of an FP8 model reads its input."""

MATRIX_STD = 0.02


def run_reference(block: str, op: Op, args: tuple[Any, ...]) -> Any:
    return op.reference(*args)


@dataclass
class BuildContext:
    rank: Rank
    device: torch.device
    dtype: torch.dtype
    values: Values
    runner: Runner = run_reference
    precision: Precision = BF16_PRECISION
    ops: "type[Ops] | None" = None
    """What the blocks call their ops through, in a mode that substitutes other ops."""
    lane: Lane = ""
    """The stream of the calls that are being made."""
    intercept: Callable[[int, str, Op, tuple[Any, ...]], Any] | None = None
    """Takes each call in place of the runner, after the number of the `Ops` that makes it. It fuses calls."""
    callers: int = 0
    """How many `Ops` have been made."""

    @property
    def config(self) -> ModelConfig:
        """The config, for blocks that only a language model has."""
        assert isinstance(self.rank.config, ModelConfig)
        return self.rank.config

    @cached_property
    def expert_peers(self) -> Peers:
        ranks = self.rank.parallelism.expert_ranks
        return Peers(ranks, self.rank.index % ranks)

    @cached_property
    def token_shares(self) -> TokenShares:
        return TokenShares(Peers(self.rank.parallelism.tp, self.rank.tp_index))

    def empty(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(size, device=self.device, dtype=dtype or self.dtype)

    def parameter(self, *size: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        return nn.Parameter(self.empty(*size, dtype=dtype), requires_grad=False)

    def concurrently(self, side: Callable[[], A], main: Callable[[], B]) -> tuple[A, B]:
        """Runs `side` on a second stream while a CUDA graph is captured. Eager steps run the two in turn."""
        forked = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if stream := _side_stream() if forked else None:
            stream.wait_stream(torch.cuda.current_stream())
        self.lane = "side"
        with torch.cuda.stream(stream) if stream else nullcontext():
            first = side()
        self.lane = "main"
        second = main()
        self.lane = ""
        if stream:
            torch.cuda.current_stream().wait_stream(stream)
        return first, second


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Ops:
    """`ops.norm(...)` hands the call to the context's runner under the block's name."""

    def __init__(self, context: BuildContext, block: str, reader: Reader) -> None:
        """`reader` is the form in which the next projection reads this block's norms and activations."""
        self._context, self._block, self._reader = context, block, reader
        self._number = context.callers = context.callers + 1

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in COLLECTIVES and name not in OPS:
            raise AttributeError(name)
        return partial(self.call, name)

    def call(self, name: str, *args: Any) -> Any:
        context, op = self._context, COLLECTIVES.get(name) or OPS[name]
        if context.intercept:
            return context.intercept(self._number, self._block, op, args)
        return context.runner(self._block, op, args)

    def matrix(self, *size: int) -> Any:
        """Makes a weight matrix of the kind that an FP8 checkpoint quantises."""
        return self._context.parameter(*size)

    def linear(self, x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
        return self.call("linear", x, weight) if bias is None else self.call("linear", x, weight, bias)

    def operand(self, x: Tensor) -> Any:
        """Prepares x once for several projections by `matrix` weights. In an FP8 model this quantises it."""
        return x
