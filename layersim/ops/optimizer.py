"""What a training step does besides its blocks' ops. The shapes of these ops count elements as tokens."""

from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Rowwise, Sampler
from layersim.spec.calls import Shape
from layersim.spec.request.values import Values

Tensors = tuple[Tensor, ...]
BETA1, BETA2, EPS, WEIGHT_DECAY = 0.9, 0.999, 1e-8, 0.01


class Optimizer(Op):
    name = "optimizer"
    updates = (5,)

    @staticmethod
    def reference(
        weights: Tensors,
        gradients: Tensors,
        means: Tensors,
        squares: Tensors,
        masters: Tensors,
        step: Tensor,
        rate: float,
    ) -> None:
        """One fused AdamW step, in place. step is an fp32 scalar that counts them.

        With fp32 `masters`, those and fp32 moments are updated, and the weights are rounded from them.
        """
        step.add_(1)
        if masters:
            gradients = tuple(gradient.float() for gradient in gradients)
        rows = list(zip(masters or weights, gradients, means, squares, strict=True))
        for dtype in dict.fromkeys(row[0].dtype for row in rows):
            own, grads, firsts, seconds = map(list, zip(*(row for row in rows if row[0].dtype == dtype), strict=True))
            torch._fused_adamw_(
                *(own, grads, firsts, seconds, [], [step] * len(own)),
                lr=rate,
                beta1=BETA1,
                beta2=BETA2,
                weight_decay=WEIGHT_DECAY,
                eps=EPS,
                amsgrad=False,
                maximize=False,
            )
        for weight, master in zip(weights, masters, strict=False):
            weight.copy_(master)

    def shape(
        self, weights: Tensors, gradients: Tensors, means: Tensors, squares: Tensors, masters: Tensors, *rest: Any
    ) -> Shape:
        return Shape.of(sum(weight.numel() for weight in weights), masters=bool(masters))

    def outputs(self, *args: Any) -> None:
        return None

    def bytes(self, shape: Shape) -> float:
        return shape.tokens * (2 * BF16 + 6 * FP32 if shape["masters"] else 7 * BF16)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        weight, gradient = make.normal(shape.tokens), make.normal(shape.tokens)
        masters = (weight.to(torch.float32, copy=True),) if shape["masters"] else ()
        mean, square = (torch.zeros_like(masters[0] if masters else weight) for _ in range(2))
        return (weight,), (gradient,), (mean,), (square,), masters, torch.zeros((), device=make.device), 0.1

    def comparable(self, args: Arguments, result: Any) -> tuple[Tensor | None, ...]:
        weights, _, means, squares, masters, step, _ = args
        return tuple(tensor.view(1, -1) for tensor in (*weights, *means, *squares, *masters, step))


class Autograd(Rowwise):
    """Autograd's own work, which no block calls: summing the gradients of a shared tensor, and joining slices."""

    name, axes, inputs = "autograd", (), 2

    @staticmethod
    def reference(first: Tensor, second: Tensor) -> Tensor:
        """The sum of two gradients [elements, 1]."""
        return first + second

    def least_bytes(self, shape: Shape, values: Values, backward: bool) -> float:
        """Autograd can join the gradients of slices by a copy, which moves two thirds of what a sum does."""
        return 2 * shape.tokens * BF16

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        return make.normal(shape.tokens, 1), make.normal(shape.tokens, 1)


class Accumulate(Autograd):
    """Autograd adds a micro-batch's weight gradients to those of the earlier micro-batches."""

    name, variant_of = "accumulate", "autograd"
