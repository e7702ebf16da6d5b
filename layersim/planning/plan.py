"""The calls and the memory of a step, found by running the real blocks on meta tensors."""

import math
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layersim.blocks.base import BuildContext
from layersim.blocks.model import build
from layersim.blocks.network import Network
from layersim.ops import COLLECTIVES, Op
from layersim.planning.training.calls import step_calls, step_collectives
from layersim.planning.training.tape import Tape
from layersim.spec.calls import Call
from layersim.spec.models.precision import BF16_PRECISION, Precision
from layersim.spec.models.robot import VlaConfig
from layersim.spec.request.parallelism import Rank
from layersim.spec.request.training import FORWARD, OPTIMIZER, STATE_BYTES, Training
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow

BY_SIZE = "multi_tensor_apply"
"""PyTorch launches these kernels once for a fixed number of elements, so a shard needs fewer of them."""


@dataclass(frozen=True)
class ResidentMemory:
    """What a rank keeps for the whole step."""

    parameters: int
    weight_bytes: int
    state_bytes: int
    kv_bytes: int


@dataclass(frozen=True)
class Plan:
    rank: Rank
    layers: tuple[tuple[str, ...], ...]
    """The layers that are built."""
    seqlens: tuple[int, ...]
    chunk: int | None
    calls: tuple[Call, ...]
    """The built layers' calls in order, without the collectives."""
    live_bytes: tuple[int, ...]
    """For each call, the activations that exist when it returns. In training, all results of the forward pass."""
    collectives: tuple[Call, ...]
    scales: dict[str, float]
    """For each block name, its count in the whole model over its count in the built layers."""
    built: ResidentMemory
    whole: dict[str, ResidentMemory]
    """The whole rank, by block name."""
    precision: Precision = BF16_PRECISION
    training: Training | None = None

    def repeats(self, call: Call) -> float:
        """The work of the whole model's step that one of the plan's calls stands for, in such calls."""
        return self.runs(call) / self.shards(call)

    def runs(self, call: Call) -> float:
        """How many calls of the whole model's step one of the plan's stands for."""
        scale = self.scales[call.block]
        if not self.training or call.phase == OPTIMIZER:
            return scale
        if call.op == "accumulate":
            # The first micro-batch's gradients have none to be added to.
            return scale * (self.training.accumulate - 1)
        return scale * self.training.accumulate

    def shards(self, call: Call) -> int:
        """The replicas that split the call's work. FSDP adds gradients and updates weights after it has split them."""
        return self.training.shards if self.training and (call.phase == OPTIMIZER or call.op == "accumulate") else 1

    def in_step(self, call: Call, kernel: KernelRow) -> KernelRow:
        """What one call's kernel comes to in the whole model's step."""
        runs, shards = self.runs(call), self.shards(call)
        launches = math.ceil(kernel.calls / shards) if shards > 1 and BY_SIZE in kernel.name else kernel.calls
        return KernelRow(kernel.name, runs * launches, runs / shards * kernel.ms)

    @property
    def block_calls(self) -> tuple[Call, ...]:
        """Those of the forward pass, which come first. Other backends can answer these."""
        return tuple(call for call in self.calls if call.phase in ("", FORWARD))

    @property
    def resident_bytes(self) -> int:
        """What the built layers hold besides activations."""
        built = self.built
        if self.training:
            return 2 * built.weight_bytes + built.parameters * STATE_BYTES[self.training.optimizer_state]
        return built.weight_bytes + built.state_bytes + built.kv_bytes

    @property
    def graphed(self) -> bool:
        """Whether the step is so launch-bound that it is deployed, and timed, as a CUDA graph."""
        return isinstance(self.rank.config, VlaConfig)

    @property
    def block_names(self) -> tuple[str, ...]:
        return tuple(name for layer in self.layers for name in layer)

    @property
    def total(self) -> ResidentMemory:
        return _sum(list(self.whole.values()))


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.collectives: list[Call] = []
        self.live_bytes: list[int] = []
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __call__(self, block: str, op: Op, args: tuple[Any, ...]) -> Any:
        call, result = Call(block, op.name, op.shape(*args)), op.outputs(*args)
        if op.name in COLLECTIVES:
            self.collectives.append(call)
            return result
        results = result if isinstance(result, tuple) else (result,)
        self._storages.update(tensor.untyped_storage() for tensor in results if tensor is not None)
        self.calls.append(call)
        self.live_bytes.append(sum(map(torch.UntypedStorage.nbytes, self._storages)))
        return result


def make_plan(
    rank: Rank,
    layers: tuple[tuple[str, ...], ...],
    seqlens: tuple[int, ...],
    chunk: int | None = None,
    precision: Precision = BF16_PRECISION,
    training: Training | None = None,
) -> Plan:
    recorder, names = _Recorder(), tuple(name for layer in layers for name in layer)
    model: Network
    if training:
        tape = Tape(rank, layers, seqlens, training)
        model, calls, collectives = tape.model, step_calls(tape, training), step_collectives(tape, training)
        live_bytes = (sum(each.size_bytes for each in tape.buffers.values() if each.maker is not None),) * len(calls)
    else:
        model = build(BuildContext(rank, torch.device("meta"), torch.bfloat16, Values(), recorder, precision), names)
        for ids, batch in model.prepare(seqlens, chunk):
            model(ids, batch)
        calls, collectives, live_bytes = tuple(recorder.calls), tuple(recorder.collectives), tuple(recorder.live_bytes)
    counts = Counter(name for layer in rank.config.layer_list() for name in layer)
    built = _resident_memory(model)
    scales = {name: counts[name] / names.count(name) if name in names else 1.0 for name in built}
    return Plan(
        rank=rank,
        layers=layers,
        seqlens=seqlens,
        chunk=chunk,
        calls=calls,
        live_bytes=live_bytes,
        collectives=collectives,
        scales=scales,
        built=_sum(list(built.values())),
        whole={name: _sum([holdings], scales[name]) for name, holdings in built.items()},
        precision=precision,
        training=training,
    )


def _resident_memory(model: Network) -> dict[str, ResidentMemory]:
    def size(tensors: list[Tensor]) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    found: dict[str, list[ResidentMemory]] = {}
    seen: set[int] = set()
    for part in model.parts():
        weights: list[Tensor] = [weight for weight in part.parameters(recurse=False) if id(weight) not in seen]
        seen.update(map(id, weights))
        weights += [matrix.values for matrix in part.quantised()]
        weight_bytes = size([*weights, *(matrix.scales for matrix in part.quantised())])
        state, kv = (size(part.caches().get(kind, [])) for kind in ("state", "kv"))
        found.setdefault(part.name, []).append(ResidentMemory(sum(w.numel() for w in weights), weight_bytes, state, kv))
    return {name: _sum(parts) for name, parts in found.items()}


def _sum(parts: list[ResidentMemory], scale: float = 1.0) -> ResidentMemory:
    return ResidentMemory(
        *(round(sum(column) * scale) for column in zip(*(vars(p).values() for p in parts), strict=True))
    )
