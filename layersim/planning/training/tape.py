"""Records which tensors a training step's calls pass to each other, on meta tensors and without a backward pass."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from layersim.blocks.training.model import Stream
from layersim.blocks.training.optimizer import AdamW, TrainedNetwork
from layersim.ops import COLLECTIVES, Op
from layersim.ops.base import BF16, as_tuple, storages
from layersim.planning.training.checkpointing import SelectivePolicy
from layersim.spec.calls import Call, Shape
from layersim.spec.request.training import BACKWARD, FORWARD, OPTIMIZER


@dataclass(frozen=True)
class Entry:
    call: Call
    layer: int | None
    """None for the embedding and the head."""
    kept: bool = False
    """Whether its results outlast a checkpointed layer's forward pass, so that it does not run again."""


@dataclass
class Buffer:
    """The memory of a weight or of a result, which views share."""

    size_bytes: int
    producer: int | None
    """The position of the call that made it; None for a weight."""
    differentiable: bool
    uses: list[tuple[int, int]] = field(default_factory=list)
    """The position of each call that touches it, and where it is among that call's arguments and then results."""
    touched_bytes: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    """How much of it the call at each position touches."""


@dataclass
class _Flow:
    """One result or weight, and the calls that will each send a gradient back to it."""

    tensor: Tensor
    readers: list[tuple[int, int]] = field(default_factory=list)
    """Each reader's position, and the number of elements that it reads."""


class Tape:
    def __init__(self, model: TrainedNetwork, seqlens: tuple[int, ...]) -> None:
        """`model` is on the meta device."""
        self.forward: list[Entry] = []
        """The calls that make new tensors. Some collectives are among them."""
        self.collectives: list[Entry] = []
        self.updates: list[Call] = []
        self.buffers: dict[torch.UntypedStorage, Buffer] = {}
        self._flows: dict[torch.UntypedStorage, list[_Flow]] = {}
        self._layer: int | None = None
        self._policy: SelectivePolicy | None = None
        self._numbers = count()
        self.model, model.context.runner = model, self._record
        [(ids, batch)] = self.model.prepare(seqlens)
        self.model(ids, batch, self._numbered)
        AdamW(self.model).step()

    def recomputed_layers(self) -> set[int | None]:
        """Checkpointing runs a layer again only if the backward pass reaches it."""
        return {entry.layer for entry in self.forward if entry.call.has_backward} - {None}

    def autograd_calls(self) -> list[Call]:
        """For each block name, as many bf16 additions as move the bytes of autograd's own adds and copies."""
        found, kernels = Counter[str](), Counter[str]()
        trained = (flows for storage, flows in self._flows.items() if self.buffers[storage].differentiable)
        for flow in (flow for flows in trained for flow in flows):
            readers = [
                (call.block, elements) for at, elements in flow.readers if (call := self.forward[at].call).has_backward
            ]
            if not readers:
                continue
            size = flow.tensor.numel()
            whole = sum(elements == size for _, elements in readers)
            sliced = whole < len(readers)
            block, adds = readers[0][0], whole + sliced - 1
            found[block] += (3 * adds + 2 * sliced) * size * flow.tensor.element_size() // (3 * BF16)
            kernels[block] += adds + sliced
        return [Call(name, "autograd", Shape.of(n), BACKWARD, launches=kernels[name]) for name, n in found.items() if n]

    def _numbered(self, layer: Callable[[Tensor, Tensor], Stream], x: Tensor, residual: Tensor) -> Stream:
        self._layer, self._policy = next(self._numbers), SelectivePolicy() if self.model.options.selective else None
        stream = layer(x, residual)
        self._layer = self._policy = None
        return stream

    def _record(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        result, shape = op.outputs(*args), op.shape(*args)
        entry = Entry(Call(block, op.name, shape, FORWARD), self._layer, bool(self._policy and self._policy.keeps(op)))
        if op.name == "optimizer":
            self.updates.append(Call(block, op.name, shape, OPTIMIZER))
            return result
        if op.name in COLLECTIVES:
            self.collectives.append(entry)
        if op.name not in COLLECTIVES or storages(as_tuple(result)) - storages(args):
            for place, tensor in enumerate((*args, *as_tuple(result))):
                if isinstance(tensor, Tensor):
                    self._touch(tensor, place, made=place >= len(args))
            self.forward.append(entry)
        return result

    def _touch(self, tensor: Tensor, place: int, made: bool) -> None:
        storage, position = tensor.untyped_storage(), len(self.forward)
        if (buffer := self.buffers.get(storage)) is None:
            if not made and not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                return  # a table
            buffer = Buffer(storage.nbytes(), position if made else None, tensor.is_floating_point())
            self.buffers[storage] = buffer
            self._flows[storage] = [] if made else [_Flow(tensor)]
        buffer.uses.append((position, place))
        buffer.touched_bytes[position] += tensor.nbytes
        flows = self._flows[storage]
        if made:
            flows.append(_Flow(tensor))
        elif tensor.is_floating_point():
            # An op may return a view of its argument, and the readers of that view send their gradients to the op.
            later = reversed(flows[1:])
            same = (flow for flow in later if flow.tensor is tensor or _extent(flow.tensor) == _extent(tensor))
            next(same, flows[0]).readers.append((position, tensor.numel()))


def _extent(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()), tensor.numel()
