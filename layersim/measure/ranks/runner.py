"""Runs a model's collectives between real ranks, and leaves its other calls to a single-GPU runner."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.profiler import record_function

from layersim.blocks.model import Model
from layersim.measure.ranks import group, vocabulary
from layersim.measure.ranks.exchanges import Exchanges
from layersim.measure.ranks.group import Collective, Communicate
from layersim.measure.step.runners import CallKey, LabellingRunner
from layersim.measure.tensors import Arguments
from layersim.ops import COLLECTIVES, Op
from layersim.ops.base import BF16
from layersim.ops.exchanges.base import Exchange
from layersim.spec.calls import Call, Shape
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE
from layersim.trace.attribute import Step
from layersim.trace.labels import op_label

EXACT_LOSS = "torch"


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
        if isinstance(op, Exchange):
            return self._exchange(block, "", op, args)
        return self._collective(block, "", group.FUNCTIONS[op.name], op.name)(args[0])

    @property
    def keys(self) -> list[CallKey]:
        return [*self.local.keys, *((len(self.local.keys) + n, None) for n in range(len(self.collectives)))]

    def in_order(self, step: Step) -> Step:
        own = self.local.in_order(replace(step, spans=tuple(span for span in step.spans if span.op not in COLLECTIVES)))
        return replace(own, spans=(*own.spans, *(span for span in step.spans if span.op in COLLECTIVES)))

    def _collective(
        self, block: str, phase: str, function: Callable[..., Tensor] = group.all_reduce_sum, op: str = "all_reduce"
    ) -> Collective:
        def run(x: Tensor) -> Tensor:
            shape = Shape.of(len(x), width=x.shape[1] * x.element_size() // BF16, ranks=self._tp)
            return self._labelled(Call(block, op, shape, phase), function, x, self._tp)

        return run

    def _exchange(self, block: str, phase: str, op: Exchange, args: Arguments) -> Any:
        """Its time includes the copies that put the rows in order."""
        call = Call(block, op.name, op.shape(*args), phase)
        mirror = replace(call, op=op.mirror, phase=BACKWARD)
        exchanges = Exchanges(lambda collective: partial(self._labelled, mirror, collective))
        return self._labelled(call, getattr(exchanges, op.name), *args)

    def _labelled(self, call: Call, function: Callable[..., Any], *args: Any) -> Any:
        if self.labels:
            self.collectives.append(call)
        with record_function(op_label(call.block, call.op)) if self.labels else nullcontext():
            return function(*args)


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
        if isinstance(op, Exchange):
            return self._exchange(block, self._phase, op, args)
        if op.name in COLLECTIVES:
            # Every rank has the residual stream's whole gradient, but only a part of that of a sum inside a block.
            backward = self._collective(block, BACKWARD) if args[0].shape[1] != self._context.config.hidden else None
            forward = self._collective(block, self._phase, group.FUNCTIONS[op.name], op.name)
            return Communicate.apply(args[0], forward, backward)
        if op.name == "loss":
            self._phase, args = RECOMPUTE, (self.with_summed_gradient(block, args[0]), *args[1:])
        return self.local(block, op, args)

    def with_summed_gradient(self, block: str, x: Tensor) -> Tensor:
        """Every rank's slice of a block reads all of x, so each computes only a part of its gradient.

        Under sequence parallelism, the backward pass of the all-gather that gave x sums the parts.
        """
        summed = self._tp == 1 or self._context.rank.parallelism.sequence_parallel
        return x if summed else Communicate.apply(x, None, self._collective(block, BACKWARD))

    def _split_vocabulary(self, embedding: str, head: str) -> None:
        backends, index = self.local.backends, self._context.rank.tp_index
        lookup, loss = backends[embedding, "embedding"], backends[head, "loss"]
        reductions = self._collective(head, FORWARD, group.all_reduce_max), self._collective(head, FORWARD)
        split_lookup = partial(vocabulary.split_lookup, lookup.runner(training=True), index)
        split_loss = partial(vocabulary.split_loss, *reductions, index)
        fused_loss = partial(vocabulary.local_loss, loss.runner(training=True), *reductions)
        backends[embedding, "embedding"] = replace(lookup, trains=split_lookup)
        backends[head, "loss"] = replace(loss, trains=split_loss if loss.name == EXACT_LOSS else fused_loss)
