"""The peak memory of a training step, from when each tensor of every layer is made and when it is last needed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby

from layersim.ops import COLLECTIVES
from layersim.ops.base import FP32, storages
from layersim.planning.training.schedule import in_flight
from layersim.planning.training.sharing import reshards
from layersim.planning.training.stages import EMBEDDING
from layersim.planning.training.tape import Buffer, Tape
from layersim.spec.calls import Call, Footprint
from layersim.spec.cards import GIB
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.request.training import BACKWARD, FORWARD, RECOMPUTE, STATE_BYTES, Training
from layersim.spec.results.step import Memory

Span = tuple[int, int, float]
"""Bytes that exist from one moment to another, both included."""


def peak_memories(
    tape: Tape, training: Training, layout: Parallelism, footprints: Mapping[Call, Footprint], stages: Sequence[range]
) -> Iterator[Memory]:
    """What a rank of each pipeline stage holds at its peak. A tensor belongs to the stage that needs it last.

    `stages` has each one's layers, and `footprints` must cover every pass of every call on the tape.
    """
    step, last = _Timeline(tape, footprints, training.checkpoint), len(stages) - 1
    of_layer = {layer: stage for stage, layers in enumerate(stages) for layer in layers}
    of_call = [
        0 if entry.call.block == EMBEDDING else last if entry.layer is None else of_layer.get(entry.layer, last)
        for entry in tape.forward
    ]
    routed = storages(weight for part in tape.model.parts() for weight in part.routed_weights())
    shards = {kind: layout.copies(routed=kind).weight_shards for kind in (False, True)}
    of_moment, parts = [of_call[position] for _, position in step.moments], [_StageSpans() for _ in stages]
    for span in step.activations():
        parts[of_moment[span[1]]].activations.append(span)
    for storage, each in tape.buffers.items():
        if each.producer is None:
            parts[of_call[each.uses[0][0]]].add_weight(step, each, shards[storage in routed], training, layout)
    for _, group in tape.model.weight_groups():
        position = max(tape.buffers[each].uses[0][0] for each in storages(group) if each in tape.buffers)
        parts[of_call[position]].updated.append(sum(w.numel() / shards[w.untyped_storage() in routed] for w in group))
    for stage, part in enumerate(parts):
        weights, gradients, own = map(step.sums, (part.weights, part.gradients, part.activations))
        # The other micro-batches in flight each hold what the stage keeps between its two passes.
        waiting = (in_flight(stage, len(stages), training.accumulate) - 1) * own[len(tape.forward) - 1]
        widened = FP32 * max(part.updated) * (training.optimizer_state == "fp32")
        activations = [*(size + waiting for size in own[: step.end]), widened]
        totals = list(map(sum, zip(weights, gradients, activations, strict=False)))
        at, state_bytes = totals.index(max(totals)), sum(part.updated) * STATE_BYTES[training.optimizer_state]
        weight, gradient, state, activation = (
            n / GIB for n in (weights[at], gradients[at], state_bytes, activations[at])
        )
        yield Memory(weight, 0.0, 0.0, activation, weight + gradient + state + activation, gradient, state)


class _StageSpans:
    def __init__(self) -> None:
        self.activations: list[Span] = []
        self.weights: list[Span] = []
        self.gradients: list[Span] = []
        self.updated: list[float] = []
        """The rank's share of the parameters of each of the optimizer's calls."""

    def add_weight(
        self, step: "_Timeline", weight: Buffer, shards: int, training: Training, layout: Parallelism
    ) -> None:
        """A weight that FSDP splits also has a whole copy at times, and so does its gradient."""
        size, by_layer, passes_end = weight.size_bytes, reshards(layout), step.end - 1
        self.weights.append((0, step.end, size / shards))
        if shards > 1:
            self.weights += [(*when, size) for when in (step.gathered(weight) if by_layer else [(0, passes_end)])]
        if not weight.differentiable:
            return
        made = step.backward(weight.uses[-1][0]) + 1
        # The gradients of earlier micro-batches are there from the start.
        first = 0 if training.accumulate > 1 else made
        self.gradients.append((first, step.end, size / shards))
        if shards > 1:
            self.gradients.append((made, step.scattered(weight), size) if by_layer else (first, passes_end, size))


class _Timeline:
    """Numbers the calls of all phases in the order that they run. These are the moments; the last is the optimizer."""

    def __init__(self, tape: Tape, footprints: Mapping[Call, Footprint], checkpoint: bool) -> None:
        self.tape = tape
        calls, positions = [entry.call for entry in tape.forward], range(len(tape.forward))

        def footprint(call: Call, phase: str) -> Footprint:
            return Footprint() if call.op in COLLECTIVES else footprints[Call(call.block, call.op, call.shape, phase)]

        self.forward_memory = [footprint(call, FORWARD) for call in calls]
        self.backward_memory = {at: footprint(call, BACKWARD) for at, call in enumerate(calls) if call.has_backward}
        recomputed = tape.recomputed_layers() if checkpoint else set()
        self.segment = [entry.layer if entry.layer in recomputed else None for entry in tape.forward]
        """For each call, the checkpointed layer that recomputes it, or None."""
        order = [(FORWARD, at) for at in positions]
        self.released: dict[int | None, int] = {}
        for segment, group in groupby(reversed(positions), self.segment.__getitem__):
            backwards = list(group)
            order += [(RECOMPUTE, at) for at in reversed(backwards) if segment is not None]
            order += [(BACKWARD, at) for at in backwards if at in self.backward_memory]
            self.released[segment] = len(order) - 1
        self.moments, self.end = {event: moment for moment, event in enumerate(order)}, len(order)
        self._units = [entry.call.block if entry.layer is None else entry.layer for entry in tape.forward]
        """For each call, the layer or other block whose weights FSDP gathers together."""
        self._visits: dict[int | str, list[tuple[int, int, int]]] = {}
        """For each visit of a pass to a unit: the start of the visit before, its own end, and the end of the next."""
        runs = [list(run) for _, run in groupby(range(self.end), lambda moment: self._units[order[moment][1]])]
        for before, run, after in zip((runs[0], *runs), runs, (*runs[1:], runs[-1]), strict=False):
            self._visits.setdefault(self._units[order[run[0]][1]], []).append((before[0], run[-1], after[-1]))

    def gathered(self, weight: Buffer) -> list[tuple[int, int]]:
        """FSDP fetches a layer while the one before it runs. A weight that several layers share stays whole."""
        unit, *others = {self._units[at] for at, _ in weight.uses}
        return [(0, self.end - 1)] if others else [(start, stop) for start, stop, _ in self._visits[unit]]

    def scattered(self, weight: Buffer) -> int:
        """FSDP splits a layer's gradients while the next layer's backward pass runs."""
        return self._visits[self._units[weight.uses[0][0]]][-1][2]

    def backward(self, position: int) -> int:
        return self.moments[BACKWARD, position]

    def saving(self, position: int) -> int:
        """The moment at which a call saves what its backward pass needs."""
        return self.moments.get((RECOMPUTE, position), position)

    def sums(self, spans: Iterable[Span]) -> list[float]:
        changes = [0.0] * (self.end + 2)
        for start, stop, size in spans:
            changes[start] += size
            changes[stop + 1] -= size
        return list(accumulate(changes))

    def activations(self) -> Iterator[Span]:
        for at, backward in self.backward_memory.items():
            start = at if self.tape.forward[at].kept else self.saving(at)
            yield start, self.backward(at), self.forward_memory[at].saved_bytes
            yield self.backward(at), self.backward(at), backward.scratch_bytes
        for at, forward in enumerate(self.forward_memory):
            yield at, at, forward.scratch_bytes
            if self.segment[at] is not None and not self.tape.forward[at].kept:
                yield at, at, forward.saved_bytes
                yield self.saving(at), self.saving(at), forward.scratch_bytes
        for buffer in self.tape.buffers.values():
            if buffer.producer is not None:
                yield from self._result(buffer, buffer.producer)

    def _result(self, buffer: Buffer, producer: int) -> Iterator[Span]:
        size, own, users = buffer.size_bytes, self.segment[producer], [at for at, _ in buffer.uses]
        reached = [(at, place) for at, place in buffer.uses if at in self.backward_memory]
        keepers = [at for at, place in reached if self.forward_memory[at].keeps >> place & 1]
        stops = [self.backward(at) for at in keepers if self.segment[at] is None]
        stops += [self.released[self.segment[at]] for at in users if self.segment[at] not in (None, own)]
        again = [self.saving(at) for at in users if own is not None and self.segment[at] == own]
        again += [self.backward(at) for at in keepers if own is not None and self.segment[at] == own]
        if self.tape.forward[producer].kept:
            stops += again
        elif again:
            yield self.saving(producer), max(again), size
        yield producer, max([users[-1], *stops]), size
        if buffer.differentiable:
            yield from self._gradient(buffer, producer, [at for at, _ in reached])

    def _gradient(self, buffer: Buffer, producer: int, users: list[int]) -> Iterator[Span]:
        """Later layers may read only a slice, such as the values, whose gradient waits for that of the rest."""
        inside = [at for at in users if self.tape.forward[at].layer == self.tape.forward[producer].layer]
        sliced = sum(buffer.touched_bytes[at] for at in set(users) - set(inside))
        # Until its reader's backward call ends, the gradient is part of that call's scratch.
        yield self.backward(users[-1]) + 1, self.backward(inside[-1]), min(buffer.size_bytes, sliced)
        yield self.backward(inside[-1]) + 1, self.backward(producer), buffer.size_bytes
