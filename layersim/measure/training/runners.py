"""Ways to answer a training step's calls. Each serves the plan's calls in order, as prefill's runners do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from layersim.backends import find_backend
from layersim.backends.selection import Choice
from layersim.measure.device import flush_l2, launch_clock_probe, synchronize
from layersim.measure.step.runners import AlternativeBackends, Answer, Plain, is_finite
from layersim.measure.training.single_call import SingleCall
from layersim.measure.workers.faults import WorkerFault, explain
from layersim.measure.workers.status import announce
from layersim.ops import Op
from layersim.planning.plan import Plan
from layersim.spec.calls import Footprint
from layersim.spec.request.training import BACKWARD, FORWARD
from layersim.trace.attribute import Event, IncompleteTrace, Span, Step
from layersim.trace.backward import Cause, causes, is_node
from layersim.trace.labels import op_label


class PlainTraining(Plain):
    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        return self.backends[block, op.name].runner(training=True)(*_fenced(args))


def _fenced(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Autograd adds gradients in the node that made them. Behind a view, the sums between ops are no op's."""
    return tuple(arg[...] if isinstance(arg, Tensor) and arg.requires_grad else arg for arg in args)


class _Counting(PlainTraining):
    def __init__(self, plan: Plan, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(choice)
        self.calls, self.alternatives, self.device, self.position = plan.calls, alternatives, device, -1
        self.to_backward = next(at for at, call in enumerate(plan.calls) if call.phase == BACKWARD)
        """From the position of a forward call to that of its backward call."""

    def advance(self, block: str, op: Op) -> int:
        self.position += 1
        assert (self.calls[self.position].block, self.calls[self.position].op) == (block, op.name)
        return self.position


class GuardedTraining(_Counting):
    """Serves a forward pass. Runs each call's backward pass at once, to pin faults and memory on that call."""

    def __init__(self, plan: Plan, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(plan, choice, alternatives, device)
        self.footprints: dict[Answer, Footprint] = {}
        self.failures: dict[Answer, str] = {}
        self.peak_bytes = 0

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        position = self.advance(block, op)
        for name in self.alternatives.get(position, ()):
            try:
                self._both_passes((position, name), name, op, args)
            except Exception as error:
                synchronize(self.device)
                self.failures[position, name] = str(explain(error))
        return self._both_passes((position, None), self.backends[block, op.name].name, op, args)

    def _both_passes(self, answer: Answer, name: str, op: Op, args: tuple[Any, ...]) -> Any:
        what = f"{op.name} backend {name} at {op.shape(*args)}"
        announce(f"compiling and running {what}, forward and backward")
        call = SingleCall(op, find_backend(op.name, name).runner(training=True), args)
        behind = answer[0] + self.to_backward, answer[1]
        self.footprints[answer], self.footprints[behind] = call.footprints(self.device)
        for kind, tensors in (("values", call.results), ("gradients", call.gradients)):
            if not all(is_finite(tensor.detach()) for tensor in tensors if tensor is not None):
                raise WorkerFault(f"{what} gave {kind} that are not finite, so its time would mean nothing")
        return call.handed_on()


class LabelledTraining(_Counting):
    """Marks each call for the profiler, and notes which autograd nodes it makes."""

    def __init__(self, plan: Plan, choice: Choice, alternatives: AlternativeBackends, device: torch.device) -> None:
        super().__init__(plan, choice, alternatives, device)
        self.answers: list[Answer] = [(position, None) for position in range(len(self.calls))]
        """The alternatives come first, in the order of their clock probes."""
        self._labelled: list[Answer] = []
        self._made: list[tuple[Answer, range]] = []

    def answer(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        position = self.advance(block, op)
        for name in self.alternatives.get(position, ()):
            self._alternative(
                position, name, SingleCall(op, find_backend(op.name, name).runner(training=True), args), op
            )
        run, args = self.backends[block, op.name].runner(training=True), _fenced(args)
        return self._marked((position, None), op, lambda: run(*args))

    def _alternative(self, position: int, name: str, call: SingleCall, op: Op) -> None:
        if op.reads_weights:
            flush_l2(self.device)
        self._marked((position, name), op, call.forward)
        self._probe((position, name))
        # In a step, what a call has saved has long left the cache.
        flush_l2(self.device)
        call.draw_gradients()
        call.backward()
        self._probe((position + self.to_backward, name))

    def _probe(self, answer: Answer) -> None:
        self.answers.insert(len(self.answers) - len(self.calls), answer)
        if self.device.type == "cuda":
            launch_clock_probe()

    def _marked(self, answer: Answer, op: Op, work: Callable[[], Any]) -> Any:
        call, first = self.calls[answer[0]], torch.autograd._get_sequence_nr()
        self._labelled.append(answer)
        with record_function(op_label(call.block, op.family)):
            result = work()
        if call.phase == FORWARD:
            self._made.append((answer, range(first, torch.autograd._get_sequence_nr())))
        return result

    def sorted(self, step: Step) -> Step:
        """`step`, whose spans are labels and autograd nodes, with one span for each of `answers`."""
        labels, nodes = ([span for span in step.spans if is_node(span) == kind] for kind in (False, True))
        if len(labels) != len(self._labelled):
            raise IncompleteTrace("the profiler's trace does not hold the calls that were made; run again")
        events: dict[Answer | None, list[Event]] = {answer: [] for answer in (*self.answers, None)}
        found = list(causes(nodes, [numbers for _, numbers in self._made]))
        if not any(cause.own for cause in found):
            raise IncompleteTrace("the profiler's trace does not number the nodes of the backward pass; run again")
        own_work = {(call.block, call.op): at for at, call in enumerate(self.calls) if call.phase == BACKWARD}
        owners = (self._owner(cause, own_work) for cause in found)
        for answer, span in zip((*self._labelled, *owners), (*labels, *nodes), strict=True):
            events[answer] += span.events
        spans = (Span(self.calls[at].block, self.calls[at].op, tuple(events[at, name])) for at, name in self.answers)
        return replace(step, spans=tuple(spans), unattributed=(*step.unattributed, *events[None]))

    def _owner(self, cause: Cause, own_work: dict[tuple[str, str], int]) -> Answer | None:
        (position, name), _ = self._made[cause.call]
        if cause.own:
            return position + self.to_backward, name
        block = self.calls[position].block
        # Where no sum or copy was planned, there are only views, which cost a CPU a little and a GPU nothing.
        sites = [(block, "accumulate")] * cause.into_weight + [(block, "autograd")]
        sites += [site for site in own_work if site[1] == "autograd"]
        return next(((own_work[site], None) for site in sites if site in own_work), None)
