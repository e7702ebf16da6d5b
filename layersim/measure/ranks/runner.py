"""Runs a model's collectives between real ranks, and leaves its other calls to a single-GPU runner."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from layersim.blocks.model import Model
from layersim.measure.ranks import group, vocabulary
from layersim.measure.step.runners import CallKey, LabellingRunner
from layersim.measure.tensors import Arguments
from layersim.ops import COLLECTIVES, Op
from layersim.ops.base import BF16
from layersim.spec.calls import Call, Shape
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE
from layersim.trace.attribute import Step
from layersim.trace.labels import op_label

Collective = Callable[[Tensor], Tensor]
EXACT_LOSS = "torch"


class _Communicate(torch.autograd.Function):
    """Runs a collective in the forward pass, the backward pass or both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective | None, backward: Collective | None) -> Tensor:
        ctx.collective = backward
        return (forward(x) if forward else x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.collective(gradient) if ctx.collective else gradient, None, None


class RankRunner:
    """If it wraps a `LabellingRunner`, it also labels the collectives, and lists them after the other calls."""

    def __init__(self, local: Any, model: Model) -> None:
        self.local, self.labels = local, isinstance(local, LabellingRunner)
        self.collectives: list[Call] = []
        self._context, self._tp = model.context, model.context.rank.parallelism.tp

    @staticmethod
    def install_hooks(model: Model) -> None:
        """Must be called once, before the model runs with runners of this class."""

    def __call__(self, block: str, op: Op, args: Arguments) -> Any:
        if op.name not in COLLECTIVES:
            return self.local(block, op, args)
        return self._collective(block, "", group.FUNCTIONS[op.name], op.name)(args[0])

    @property
    def keys(self) -> list[CallKey]:
        return [*self.local.keys, *((len(self.local.keys) + n, None) for n in range(len(self.collectives)))]

    def in_order(self, step: Step) -> Step:
        own = self.local.in_order(replace(step, spans=tuple(span for span in step.spans if span.op not in COLLECTIVES)))
        return replace(own, spans=(*own.spans, *(span for span in step.spans if span.op in COLLECTIVES)))

    def _collective(
        self, block: str, phase: str, function: Collective = group.all_reduce_sum, op: str = "all_reduce"
    ) -> Collective:
        def run(x: Tensor) -> Tensor:
            if self.labels:
                shape = Shape.of(len(x), width=x.shape[1] * x.element_size() // BF16, ranks=self._tp)
                self.collectives.append(Call(block, op, shape, phase))
            with record_function(op_label(block, op)) if self.labels else nullcontext():
                return function(x)

        return run


class TrainingRankRunner(RankRunner):
    """Also sums the gradients of each block's input, and splits the lookup and the loss over the vocabulary."""

    def __init__(self, local: Any, model: Model) -> None:
        super().__init__(local, model)
        self._phase = FORWARD
        if self._tp > 1:
            self._split_vocabulary(model.embedding.name, model.head.name)

    @staticmethod
    def install_hooks(model: Model) -> None:
        def hook(block: Any, args: Arguments) -> Arguments:
            return block.context.runner.with_summed_gradient(block.name, args[0]), *args[1:]

        for block in model.blocks:
            block.register_forward_pre_hook(hook)

    def __call__(self, block: str, op: Op, args: Arguments) -> Any:
        if op.name in COLLECTIVES:
            # Every rank has the residual stream's whole gradient, but only a part of that of a sum inside a block.
            backward = self._collective(block, BACKWARD) if args[0].shape[1] != self._context.config.hidden else None
            forward = self._collective(block, self._phase, group.FUNCTIONS[op.name], op.name)
            return _Communicate.apply(args[0], forward, backward)
        if op.name == "loss":
            self._phase, args = RECOMPUTE, (self.with_summed_gradient(block, args[0]), *args[1:])
        return self.local(block, op, args)

    def with_summed_gradient(self, block: str, x: Tensor) -> Tensor:
        """Every rank's slice of a block reads all of x, so each computes only a part of its gradient."""
        return x if self._tp == 1 else _Communicate.apply(x, None, self._collective(block, BACKWARD))

    def _split_vocabulary(self, embedding: str, head: str) -> None:
        backends, index = self.local.backends, self._context.rank.index
        lookup, loss = backends[embedding, "embedding"], backends[head, "loss"]
        reductions = self._collective(head, FORWARD, group.all_reduce_max), self._collective(head, FORWARD)
        split_lookup = partial(vocabulary.split_lookup, lookup.runner(training=True), index)
        split_loss = partial(vocabulary.split_loss, *reductions, index)
        fused_loss = partial(vocabulary.local_loss, loss.runner(training=True), *reductions)
        backends[embedding, "embedding"] = replace(lookup, trains=split_lookup)
        backends[head, "loss"] = replace(loss, trains=split_loss if loss.name == EXACT_LOSS else fused_loss)
