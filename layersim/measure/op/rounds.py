"""A round of calls of one function. Each call has its own copy of the inputs, restored and evicted from the cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layersim.measure.op import gradients
from layersim.measure.tensors import Arguments, copy_arguments, tensors_in
from layersim.ops import Op
from layersim.ops.base import Sampler
from layersim.spec.scenarios.settings import BACKWARD, FORWARD

FLUSH_BYTES = 256 * 2**20
"""Several times any card's L2 cache."""


class Round:
    """`prepare` is not timed, and comes before every `call`. Both can be captured in a CUDA graph."""

    def __init__(self, op: Op, run: Callable[..., Any], args: Arguments, passes: str, calls: int) -> None:
        self.calls, self._run, self._passes, self._drawn = calls, run, passes, args
        self.device = next(arg.device for arg in args if isinstance(arg, Tensor))
        tensors = tensors_in(args)
        self._written = [at for at in tensors if at in op.consumes + op.updates]
        # The tables and the batch stay the same objects, because libraries cache by their identity.
        rotated = [at for at in tensors if at not in op.tables]
        self._sets = [copy_arguments(args, rotated if index else self._written) for index in range(calls)]
        self._flush = torch.zeros(FLUSH_BYTES // 4 if self.device.type == "cuda" else 0, device=self.device)
        self._leaves = [] if passes == FORWARD else gradients.differentiable(op, args)
        self._incoming: dict[int, Tensor] = {}
        if passes != FORWARD:
            outs = gradients.forward(run, gradients.as_leaves(self._sets[0], self._leaves))
            self._incoming = gradients.incoming_gradients(outs, Sampler(self.device, torch.bfloat16, seed=1))
        self._incoming_sets = [{at: grad.clone() for at, grad in self._incoming.items()} for _ in range(calls)]
        self._args: list[Arguments] = []
        self._outs: list[dict[int, Tensor]] = []
        self.results: list[Any] = []
        """The results are kept until the next round, so that no call reuses the previous call's memory."""

    def prepare(self) -> None:
        self.results, self._outs = [], []
        for args, incoming in zip(self._sets, self._incoming_sets, strict=True):
            for position in self._written:
                args[position].copy_(self._drawn[position])
            # Some backward kernels overwrite the gradient that they are given.
            for position, gradient in incoming.items():
                gradient.copy_(self._incoming[position])
        # The leaves are new each time, because autograd ties a leaf to its first stream, which breaks a capture.
        self._args = [gradients.as_leaves(args, self._leaves) for args in self._sets]
        if self._passes == BACKWARD:
            self._outs = [gradients.forward(self._run, args) for args in self._args]
        # Reading evicts the inputs. Writing would too, but leave dirty lines for the timed kernel to write back.
        self._flush.sum()

    def call(self, index: int) -> None:
        args = self._args[index]
        if self._passes == FORWARD:
            self.results.append(self._run(*args))
            return
        outs = self._outs[index] if self._passes == BACKWARD else gradients.forward(self._run, args)
        self.results.append(gradients.backward(outs, [args[at] for at in self._leaves], self._incoming_sets[index]))

    def call_all(self) -> None:
        for index in range(self.calls):
            self.call(index)
