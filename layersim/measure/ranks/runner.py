"""Answers a model's collectives with real ones, and leaves its other calls to a lone rank's runner."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from layersim.backends import Backend
from layersim.blocks.model import Model
from layersim.measure.ranks import group, vocabulary
from layersim.measure.step.runners import Plain
from layersim.ops import COLLECTIVES, Op
from layersim.ops.base import BF16
from layersim.spec.calls import Call, Shape
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE
from layersim.trace.labels import op_label

Exchange = Callable[[Tensor], Tensor]
EXACT_LOSS = "torch"


class _Exchanged(torch.autograd.Function):
    """Communicates in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Exchange | None, backward: Exchange | None) -> Tensor:
        ctx.exchange = backward
        return (forward(x) if forward else x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(gradient) if ctx.exchange else gradient, None, None


class Joined:
    def __init__(self, lone: Plain, model: Model, labels: bool = False) -> None:
        self.lone, self._context, self._labels, self._phase = lone, model.context, labels, ""
        self._tp = model.context.rank.parallelism.tp
        self.collectives: list[Call] = []
        """With `labels`, for which it serves a single step: those made so far, in order."""

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        if op.name not in COLLECTIVES:
            return self.lone(block, op, args)
        how = group.summed if op.name == "all_reduce" else group.side_by_side
        return self._collective(block, args[0], self._exchange(block, self._phase, how, op.name))

    def _collective(self, block: str, x: Tensor, exchange: Exchange) -> Tensor:
        return exchange(x)

    def _exchange(self, block: str, phase: str, how: Exchange = group.summed, op: str = "all_reduce") -> Exchange:
        def exchange(x: Tensor) -> Tensor:
            if self._labels:
                shape = Shape.of(len(x), width=x.shape[1] * x.element_size() // BF16, ranks=self._tp)
                self.collectives.append(Call(block, op, shape, phase))
            with record_function(op_label(block, op)) if self._labels else nullcontext():
                return how(x)

        return exchange


class JoinedTraining(Joined):
    """The model must have been through `sum_input_gradients`."""

    def __init__(self, lone: Plain, model: Model, labels: bool = False) -> None:
        super().__init__(lone, model, labels)
        self._phase = FORWARD
        if self._tp > 1:
            self._split_vocabulary(lone.backends, model.embedding.name, model.head.name)

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        if op.name != "loss":
            return super().__call__(block, op, args)
        loss = self.lone(block, op, (self.entering(block, args[0]), *args[1:]))
        self._phase = RECOMPUTE
        return loss

    def entering(self, block: str, x: Tensor) -> Tensor:
        """Every rank's slice of a block reads all of x, so each has only a part of its gradient."""
        return x if self._tp == 1 else _Exchanged.apply(x, None, self._exchange(block, BACKWARD))

    def _collective(self, block: str, x: Tensor, exchange: Exchange) -> Tensor:
        # The residual stream's gradient is whole on every rank. That of a sum inside a block is not.
        inside = x.shape[1] != self._context.config.hidden
        return _Exchanged.apply(x, exchange, self._exchange(block, BACKWARD) if inside else None)

    def _split_vocabulary(self, backends: dict[tuple[str, str], Backend], embedding: str, head: str) -> None:
        index, lookup, loss = self._context.rank.index, backends[embedding, "lookup"], backends[head, "loss"]
        reductions = self._exchange(head, FORWARD, group.largest), self._exchange(head, FORWARD)
        backends[embedding, "lookup"] = replace(
            lookup, trains=partial(vocabulary.split_lookup, lookup.runner(training=True), index)
        )
        backends[head, "loss"] = replace(
            loss,
            trains=partial(vocabulary.split_loss, *reductions, index)
            if loss.name == EXACT_LOSS
            else partial(vocabulary.own_words_loss, loss.runner(training=True), *reductions),
        )


def sum_input_gradients(model: Model) -> None:
    """From here on, the model's runner must be a `JoinedTraining`."""

    def hook(block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return block.context.runner.entering(block.name, args[0]), *args[1:]

    for block in model.blocks:
        block.register_forward_pre_hook(hook)
