"""Checks a backend's results and every gradient against the reference, as a training step calls it."""

from dataclasses import replace
from typing import Any

import torch

from layersim.backends import find_backend
from layersim.backends.plugins import WrongArguments
from layersim.measure.op.checking import LONG, RAGGED, check
from layersim.measure.op.gradients import as_leaves, check_gradients, differentiable
from layersim.measure.workers.faults import WorkerFault
from layersim.ops import OPS, Op
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError
from layersim.spec.results.verdict import Verdict
from layersim.trace.attribute import IncompleteTrace

EVEN = (130,) * 3


def training_trials(op: Op, like: Shape) -> list[Shape]:
    workloads: list[tuple[int, ...]] = [RAGGED, *[EVEN] * op.sequential]
    workloads += [(LONG,)] * op.long_backward
    return [replace(like, tokens=sum(each), lengths=each, prefixes=(0,) * len(each)) for each in workloads]


def check_training(op_name: str, name: str, shapes: list[Shape], card: Card) -> Verdict:
    try:
        return _check_both_passes(op_name, name, shapes, card)
    except (WorkerFault, IncompleteTrace, WrongArguments):
        raise
    except LayersimError as refusal:  # these versions of the libraries have no such backward pass
        return Verdict(op_name, name, "skipped", reason=str(refusal))


def _check_both_passes(op_name: str, name: str, shapes: list[Shape], card: Card) -> Verdict:
    run = find_backend(op_name, name).runner(training=True)

    @torch.enable_grad()
    def as_in_a_step(*args: Any) -> Any:
        """With gradients on, libraries and the compiler choose other kernels."""
        return run(*as_leaves(args, differentiable(OPS[op_name], args)))

    verdict = check(op_name, name, shapes, card, as_in_a_step)
    if verdict.status != "passed" or op_name == "optimizer":
        return verdict
    errors = [verdict.error or 0.0]
    for shape in shapes:
        for redraw in dict.fromkeys((None, OPS[op_name].with_strong_decay)):
            try:
                errors.append(check_gradients(op_name, name, shape, card, run, redraw))
            except WorkerFault as fault:
                return Verdict(op_name, name, "failed", reason=f"{fault}{', under strong decay' if redraw else ''}")
    return Verdict(op_name, name, "passed", error=max(errors))
