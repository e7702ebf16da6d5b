"""Holds a backend's results and every gradient against the reference, as a training step calls it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from layersim.backends import find_backend
from layersim.measure.op.checking import LONG, RAGGED, check
from layersim.measure.op.gradients import as_leaves, check_gradients, differentiable
from layersim.measure.tensors import Arguments
from layersim.measure.workers.faults import WorkerFault
from layersim.ops import OPS, Op
from layersim.ops.dplr import LEAST_LOG_DECAY
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.errors import LayersimError
from layersim.spec.results.verdict import Verdict
from layersim.trace.attribute import IncompleteTrace

EVEN = (130,) * 3
LONG_FAMILIES = ("gdn", "attention", "conv", "ssd")
"""The other scans' references save too much for their backward pass at that length."""
FASTEST_RATE = 16
"""The largest exp(A_log) that a model starts with. Within a chunk, exp(-decay) then overflows fp32."""


def _redrawn(position: int, as_rate: bool = False) -> Callable[[Arguments], Arguments]:
    """Every head forgets within a few tokens. The argument is a log decay or, with `as_rate`, A_log."""

    def redraw(args: Arguments) -> Arguments:
        old = args[position]
        share = torch.rand(old.shape, device=old.device, generator=torch.Generator(old.device).manual_seed(2))
        least = LEAST_LOG_DECAY if args[-1] is True else -FASTEST_RATE  # dplr's promise of a bound
        new = (1 + (FASTEST_RATE - 1) * share).log() if as_rate else least * share
        return *args[:position], new.to(old.dtype), *args[position + 1 :]

    return redraw


STRONG_DECAY = {
    **dict.fromkeys(("gdn", "gdn_l2", "row_gdn"), _redrawn(3)),
    "comba": _redrawn(4),
    "dplr": _redrawn(5),
    "kda": _redrawn(5, as_rate=True),
    "ssd": _redrawn(4, as_rate=True),
}


def training_trials(op: Op, like: Shape) -> list[Shape]:
    workloads: list[tuple[int, ...]] = [RAGGED, *[EVEN] * op.sequential]
    workloads += [(LONG,)] * (op.family in LONG_FAMILIES)
    return [replace(like, tokens=sum(each), lengths=each, prefixes=(0,) * len(each)) for each in workloads]


def check_training(op_name: str, name: str, shapes: list[Shape], card: Card) -> Verdict:
    try:
        return _check_both_passes(op_name, name, shapes, card)
    except (WorkerFault, IncompleteTrace):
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
    if verdict.status != "passed":
        return verdict
    errors = [verdict.error or 0.0]
    for shape in shapes:
        for redraw in dict.fromkeys((None, STRONG_DECAY.get(op_name))):
            try:
                errors.append(check_gradients(op_name, name, shape, card, run, redraw))
            except WorkerFault as fault:
                return Verdict(op_name, name, "failed", reason=f"{fault}{', under strong decay' if redraw else ''}")
    return Verdict(op_name, name, "passed", error=max(errors))
