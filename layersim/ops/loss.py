"""The head's projection and the cross-entropy, as one op, so that a backend need not hold all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Arguments, Op, Sampler
from layersim.spec.calls import Shape

NO_TARGET = -100


class Loss(Op):
    name = "loss"
    reads_weights = True
    tables = (2,)

    @staticmethod
    def reference(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy, an fp32 scalar, of x [tokens, hidden] under weight [vocab, hidden].

        targets is int64 [tokens], with -100 for tokens that do not count.
        """
        return F.cross_entropy(F.linear(x, weight).float(), targets, ignore_index=NO_TARGET)

    def shape(self, x: Tensor, weight: Tensor, targets: Tensor) -> Shape:
        return Shape.of(len(x), hidden=weight.shape[1], vocab=len(weight))

    def outputs(self, x: Tensor, *rest: Any) -> Tensor:
        return torch.empty((), device=x.device, dtype=torch.float32)

    def flops(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["hidden"] * shape["vocab"]

    def bytes(self, shape: Shape) -> float:
        return (shape.tokens + shape["vocab"]) * shape["hidden"] * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * shape["vocab"],)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        hidden, vocab = shape["hidden"], shape["vocab"]
        return shape.tokens * vocab, shape.tokens * hidden, hidden * vocab

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        hidden, vocab = shape["hidden"], shape["vocab"]
        targets = make.uniform(shape.tokens, high=vocab - 1).long()
        targets[1::7] = NO_TARGET
        return make.normal(shape.tokens, hidden), make.normal(vocab, hidden, std=2 * hidden**-0.5), targets

    def comparable(self, args: Arguments, result: Any) -> tuple[Tensor | None, ...]:
        return (result.view(1, 1),)
