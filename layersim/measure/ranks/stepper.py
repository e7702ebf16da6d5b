"""A lone rank's layers, made one part of a model that all ranks step together."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from layersim.blocks.model import Model
from layersim.blocks.training.model import TrainedModel
from layersim.measure import device as gpu
from layersim.measure.ranks.group import copy_from_leader
from layersim.measure.ranks.runner import Joined, sum_input_gradients
from layersim.measure.step.runners import AlternativeBackends, Answer, Plain, is_finite
from layersim.measure.step.stepper import Marking, Stepper
from layersim.measure.training.runners import LabelledTraining
from layersim.measure.training.stepper import TrainingStepper
from layersim.measure.workers.faults import WorkerFault
from layersim.ops import COLLECTIVES
from layersim.spec.calls import Call
from layersim.spec.request.parallelism import Rank
from layersim.trace.attribute import Step
from layersim.trace.backward import with_node_labels
from layersim.trace.timeline import Trace


class JoinedMarking(Joined):
    """Its answers are those of the plan's calls, and then one for each collective."""

    def __init__(self, lone: Marking, model: Model) -> None:
        super().__init__(cast(Plain, lone), model, labels=True)
        self._marking = lone

    @property
    def answers(self) -> list[Answer]:
        own = self._marking.answers
        return [*own, *((len(own) + number, None) for number in range(len(self.collectives)))]

    def sorted(self, step: Step) -> Step:
        """`step` with one span for each of `answers`."""
        exchanges = [span for span in step.spans if span.op in COLLECTIVES]
        step = replace(step, spans=tuple(span for span in step.spans if span.op not in COLLECTIVES))
        if isinstance(self._marking, LabelledTraining):
            step = self._marking.sorted(step)
        return replace(step, spans=(*step.spans, *exchanges))


class RankStepper(Stepper):
    model: Model

    def __init__(self, lone: Stepper, unsharded: Rank) -> None:
        """Every rank must make one at the same time."""
        self._lone, self.plan, self.turns, self.subject = lone, lone.plan, lone.turns, lone.subject
        self.choice, self.device, self.on_gpu = lone.choice, lone.device, lone.on_gpu
        self.model = model = cast(Model, lone.model)
        self.collectives: tuple[Call, ...] = ()
        """Those of the last step that was attributed, in the order of their answers."""
        self._copy_unsplit_weights(unsharded)
        model.words = range(unsharded.config.vocab)  # type: ignore[union-attr]
        self.passes = lone.passes = model.prepare(self.plan.seqlens, self.plan.chunk)
        for ids, _ in self.passes:
            copy_from_leader(ids)
        if self.plan.training:
            sum_input_gradients(model)

    def _copy_unsplit_weights(self, unsharded: Rank) -> None:
        """Each rank drew its own weights, but all must route alike."""
        context = replace(self.model.context, rank=unsharded, device=torch.device("meta"))
        whole = TrainedModel(context, self.plan.layers) if context.training else Model(context, self.plan.block_names)
        shapes = {name: weight.shape for name, weight in whole.named_parameters()}
        for name, weight in self.model.named_parameters():
            if weight.shape == shapes[name]:
                copy_from_leader(weight)

    def require_finite(self) -> None:
        if isinstance(self._lone, TrainingStepper):
            ends = [self._lone.gradients(self.plain())]
        else:
            self.model.context.runner = self.plain()
            ends = [self.model(ids, batch) for ids, batch in self.passes]
        if not all(map(is_finite, ends)):
            raise WorkerFault(f"{self.subject} gave values that are not finite, so its time would mean nothing")

    def step(self, runner: Any) -> None:
        self._lone.step(runner)

    def plain(self) -> Joined:
        return Joined(cast(Plain, self._lone.plain()), self.model)

    def labelled(self, alternatives: AlternativeBackends) -> Any:
        return JoinedMarking(self._lone.labelled(alternatives), self.model)

    def attributed(self, trace: Trace, runners: Sequence[Any]) -> list[Step]:
        steps = super().attributed(with_node_labels(trace) if self.plan.training else trace, runners)
        self.collectives = tuple(runners[-1].collectives)
        # The caller reports a trace that lacks a step.
        return [runner.sorted(step) for runner, step in zip(runners, steps, strict=False)]

    def repeat(self, steps: int, wait: bool = True) -> None:
        """A count and not a time, because a rank that took one step more would wait for the others for ever."""
        runner, queued = self.plain(), deque[torch.cuda.Event]()
        for _ in range(steps):
            self.step(runner)
            if self.on_gpu:
                queued.append(torch.cuda.current_stream().record_event())
                if len(queued) > 1:
                    queued.popleft().synchronize()
        if wait:
            gpu.synchronize(self.device)
