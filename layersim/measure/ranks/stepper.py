"""A lone rank's layers, made one part of a model that all ranks step together."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from layersim.blocks.model import Model
from layersim.measure import device as gpu
from layersim.measure.ranks.group import copy_from_leader
from layersim.measure.ranks.runner import Joined, JoinedTraining, sum_input_gradients
from layersim.measure.step.runners import AlternativeBackends, Answer, Plain, is_finite
from layersim.measure.step.stepper import Marking, Stepper
from layersim.measure.training.runners import LabelledTraining
from layersim.measure.training.stepper import TrainingStepper
from layersim.measure.workers.faults import WorkerFault
from layersim.ops import COLLECTIVES, Op
from layersim.spec.calls import Call
from layersim.spec.request.parallelism import Rank
from layersim.trace.attribute import Step
from layersim.trace.backward import with_node_labels
from layersim.trace.timeline import Trace


class JoinedMarking:
    """Its answers are those of the plan's calls, and then one for each collective."""

    def __init__(self, joined: Joined) -> None:
        self.joined = joined

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return self.joined(block, op, args)

    @property
    def answers(self) -> list[Answer]:
        own = cast(Marking, self.joined.lone).answers
        return [*own, *((len(own) + number, None) for number in range(len(self.joined.collectives)))]


class RankStepper(Stepper):
    model: Model
    joined = Joined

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

    def _copy_unsplit_weights(self, unsharded: Rank) -> None:
        """Each rank drew its own weights, but all must route alike."""
        context = replace(self.model.context, rank=unsharded, device=torch.device("meta"))
        whole = self.plan.mode.build(context, self.plan.layers)
        shapes = {name: weight.shape for name, weight in whole.named_parameters()}
        for name, weight in self.model.named_parameters():
            if weight.shape == shapes[name]:
                copy_from_leader(weight)

    def _ends(self) -> list[Tensor]:
        self.model.context.runner = self.plain()
        return [self.model(ids, batch) for ids, batch in self.passes]

    def require_finite(self) -> None:
        if not all(map(is_finite, self._ends())):
            raise WorkerFault(f"{self.subject} gave values that are not finite, so its time would mean nothing")

    def step(self, runner: Any) -> None:
        self._lone.step(runner)

    def plain(self) -> Joined:
        return self.joined(cast(Plain, self._lone.plain()), self.model)

    def labelled(self, alternatives: AlternativeBackends) -> Any:
        return JoinedMarking(self.joined(cast(Plain, self._lone.labelled(alternatives)), self.model, labels=True))

    def attributed(self, trace: Trace, runners: Sequence[Any]) -> list[Step]:
        """With the collectives' spans after those of the plan's calls."""
        self.collectives, found = tuple(runners[-1].joined.collectives), []
        # The caller reports a trace that lacks a step.
        for runner, step in zip(runners, super().attributed(trace, runners), strict=False):
            own = replace(step, spans=tuple(span for span in step.spans if span.op not in COLLECTIVES))
            own = self._in_order(runner.joined.lone, own)
            found.append(replace(own, spans=(*own.spans, *(span for span in step.spans if span.op in COLLECTIVES))))
        return found

    def _in_order(self, lone: Any, step: Step) -> Step:
        return step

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


class TrainingRankStepper(RankStepper):
    joined = JoinedTraining

    def __init__(self, lone: Stepper, unsharded: Rank) -> None:
        super().__init__(lone, unsharded)
        sum_input_gradients(self.model)

    def _ends(self) -> list[Tensor]:
        return [cast(TrainingStepper, self._lone).gradients(self.plain())]

    def attributed(self, trace: Trace, runners: Sequence[Any]) -> list[Step]:
        return super().attributed(with_node_labels(trace), runners)

    def _in_order(self, lone: LabelledTraining, step: Step) -> Step:
        return lone.sorted(step)
