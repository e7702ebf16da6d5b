"""Every phase's calls of a training step, derived from those of its forward pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from layersim.ops import COLLECTIVES
from layersim.planning.training.stages import EMBEDDING
from layersim.planning.training.tape import Entry, Tape
from layersim.spec.calls import Call, Shape
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE, Training

LOSS_REDUCTIONS = (2, 4)
"""The widths, in bf16 elements, of a split loss's fp32 all-reduces: the largest logit, then the sum and the target."""


def step_calls(tape: Tape, training: Training) -> tuple[Call, ...]:
    """The calls that reach a runner come first, in order. Then come the backward calls and autograd's own work."""
    local = [entry for entry in tape.forward if entry.call.op not in COLLECTIVES]
    forward = [entry.call for entry in local]
    calls = [*forward, *_recomputed(tape, local), *tape.updates]
    calls += [replace(call, phase=BACKWARD) for call in forward if call.has_backward]
    calls += tape.autograd_calls()
    if training.accumulate > 1:
        weights = Counter[str]()
        for update in tape.updates:
            weights[update.block] += update.shape.tokens
        calls += [Call(block, "accumulate", Shape.of(n), BACKWARD) for block, n in weights.items()]
    return tuple(calls)


def backward_positions(calls: Sequence[Call]) -> dict[int, int]:
    """For the position of each forward call among a plan's calls, that of its backward call if it has one."""
    first = next(at for at, call in enumerate(calls) if call.phase == BACKWARD)
    forward = (at for at, call in enumerate(calls) if call.phase == FORWARD and call.has_backward)
    return dict(zip(forward, count(first)))


def step_collectives(tape: Tape) -> tuple[Call, ...]:
    """Each block's all-reduce has a twin for its input's gradient. The embedding's twin runs in the head."""
    forward, head = [entry.call for entry in tape.collectives], tape.forward[-1].call
    tp = tape.model.context.rank.parallelism.tp
    sizes = (Shape.of(head.shape.tokens, width=width, ranks=tp) for width in LOSS_REDUCTIONS if tp > 1)
    loss = [Call(head.block, "all_reduce", shape, FORWARD) for shape in sizes]
    backward = []
    for call in sorted(forward, key=lambda call: call.block == EMBEDDING):
        if call.op == "all_reduce":
            backward.append(Call(head.block if call.block == EMBEDDING else call.block, call.op, call.shape, BACKWARD))
        backward += [Call(call.block, *each, BACKWARD) for each in COLLECTIVES[call.op].backward(call.shape)]
    return (*forward, *loss, *_recomputed(tape, tape.collectives), *backward)


def _recomputed(tape: Tape, entries: list[Entry]) -> list[Call]:
    """The calls that checkpointing repeats, starting with the last layer."""
    layers = tape.recomputed_layers() if tape.model.options.checkpoint else set()
    again = [entry for entry in entries if entry.layer in layers and not entry.kept]
    return [replace(entry.call, phase=RECOMPUTE) for entry in sorted(again, key=lambda entry: -(entry.layer or 0))]
