"""A plan's layers with their optimizer, built on the device and ready to train."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layersim.blocks.base import BuildContext, Runner
from layersim.blocks.training.model import Around, TrainedModel, directly
from layersim.blocks.training.optimizer import AdamW
from layersim.measure.step.runners import AlternativeBackends, is_finite
from layersim.measure.step.stepper import Marking, Stepper
from layersim.measure.training.runners import GuardedTraining, LabelledTraining, PlainTraining
from layersim.measure.workers.faults import WorkerFault
from layersim.measure.workers.status import announce
from layersim.trace.attribute import IncompleteTrace, Step
from layersim.trace.backward import with_node_labels
from layersim.trace.timeline import Trace

# A layer is recomputed to its end, so that the calls do not depend on what each backend saves.
checkpointed: Around = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, early_stop=False)


class TrainingStepper(Stepper):
    """A step is one micro-batch and the update. With accumulation, its gradients add to those of earlier steps."""

    model: TrainedModel

    @torch.no_grad()
    def build(self, context: BuildContext) -> TrainedModel:
        model = cast(TrainedModel, super().build(context))
        self.training, self.optimizer = model.options, AdamW(model)
        return model

    def step(self, runner: Runner) -> None:
        self.gradients(runner)
        self._update()

    def gradients(self, runner: Runner) -> Tensor:
        """Returns the loss."""
        self.model.context.runner = runner
        # On a thread of its own, the backward pass would be outside the step's labels.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss = self.model(*self.passes[0], checkpointed if self.training.checkpoint else directly)
            loss.backward()
        return loss.detach()

    def _update(self) -> None:
        self.optimizer.step()
        if self.training.accumulate == 1:
            self.model.zero_grad()

    def guarded_step(self, alternatives: AlternativeBackends) -> GuardedTraining:
        guard = self.model.context.runner = GuardedTraining(self.plan, self.choice, alternatives, self.device)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self.model(*self.passes[0])
        announce(f"training {self.subject}")
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.gradients(self.plain())
        for name, weight in self.model.named_parameters():
            if weight.grad is None or not is_finite(weight.grad):
                raise WorkerFault(
                    f"{name} got no finite gradient in {self.subject}; see `layersim verify --mode train`"
                )
        self._update()
        guard.peak_bytes = torch.cuda.max_memory_allocated() if self.on_gpu else 0
        return guard

    def plain(self) -> Runner:
        return PlainTraining(self.choice)

    def labelled(self, alternatives: AlternativeBackends) -> LabelledTraining:
        return LabelledTraining(self.plan, self.choice, alternatives, self.device)

    def attributed(self, trace: Trace, runners: Sequence[Marking]) -> list[Step]:
        steps = super().attributed(with_node_labels(trace), runners)
        if (replays := len(steps) - len(runners)) < 0:
            raise IncompleteTrace("the profiler's trace does not hold the steps that were run; run again")
        labelled = zip(runners, steps[replays:], strict=True)
        return [*steps[:replays], *(cast(LabelledTraining, runner).sorted(step) for runner, step in labelled)]
