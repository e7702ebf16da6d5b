"""Builds a plan's layers and their optimizer on the device, and runs training steps through them."""

import torch
from torch import Tensor

from layersim.blocks.context import Runner
from layersim.blocks.training.optimizer import AdamW, TrainedNetwork
from layersim.measure.step.job import AlternativeBackends, Job
from layersim.measure.step.stepper import Stepper
from layersim.measure.tensors import is_finite
from layersim.measure.training.checkpointing import around_layers
from layersim.measure.training.runners import TrainingCheckingRunner, TrainingLabellingRunner, TrainingPlainRunner
from layersim.measure.workers.faults import WorkerFault
from layersim.measure.workers.gpu_sharing import GpuLock
from layersim.measure.workers.status import announce


class TrainingStepper(Stepper):
    """A step is one micro-batch and the update. With accumulation, its gradients add to those of earlier steps."""

    plain_runner, labelling_runner = TrainingPlainRunner, TrainingLabellingRunner
    model: TrainedNetwork

    @torch.no_grad()
    def __init__(self, job: Job, lock: GpuLock | None = None) -> None:
        super().__init__(job, lock)
        self.optimizer = AdamW(self.model)

    def step(self, runner: Runner) -> None:
        self._forward_and_backward(runner)
        self._update()

    def outputs(self) -> list[Tensor]:
        return [self._forward_and_backward(self.plain())]

    def _forward_and_backward(self, runner: Runner) -> Tensor:
        self.model.context.runner = runner
        # On a thread of its own, the backward pass would be outside the step's labels.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss = self.model(*self.passes[0], around_layers(self.model.options, self.model.context))
            loss.backward()
        return loss.detach()

    def _update(self) -> None:
        self.optimizer.step()
        if self.model.options.accumulate == 1:
            self.model.zero_grad()

    def checked_step(self, alternatives: AlternativeBackends) -> TrainingCheckingRunner:
        checked = self.model.context.runner = TrainingCheckingRunner(self.job, alternatives)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            self.model(*self.passes[0])
        announce(f"training {self.subject}")
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._forward_and_backward(self.plain())
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and (weight.grad is None or not is_finite(weight.grad)):
                raise WorkerFault(
                    f"{name} got no finite gradient in {self.subject}; see `layersim verify --mode train`"
                )
        self._update()
        checked.peak_bytes = torch.cuda.max_memory_allocated() if self.on_gpu else 0
        return checked
