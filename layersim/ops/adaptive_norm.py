"""The norm of a robot model's stages: LayerNorm or RMSNorm, whose scale and shift may follow the time step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, Op, Sampler, empty
from layersim.spec.calls import Shape

OPTIONAL = ("residual", "gate", "weight", "gamma", "beta")


class AdaptiveNorm(Op):
    name, variant_of = "adaptive_norm", "norm"

    @staticmethod
    def reference(
        x: Tensor,
        residual: Tensor | None,
        gate: Tensor | None,
        weight: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        eps: float,
        centered: bool,
    ) -> tuple[Tensor, Tensor]:
        """Returns (1 + gamma) * norm(sum) * weight + beta, and sum = residual + gate * x. None leaves a term out.

        x, residual and the results are [batch, rows, dim]; weight is [dim]; gate, gamma and beta are [batch, dim].
        `centered` subtracts the mean, as LayerNorm does.
        """
        total = x if residual is None else x + residual if gate is None else torch.addcmul(residual, x, gate[:, None])
        if centered and gamma is None and (beta is None or len(beta) == 1):
            return F.layer_norm(total, x.shape[2:], weight, None if beta is None else beta[0], eps), total
        normed = total.float()
        if centered:
            normed = F.layer_norm(normed, x.shape[2:], eps=eps)
        else:
            normed = normed * torch.rsqrt(normed.pow(2).mean(-1, keepdim=True) + eps)
        if gamma is not None:
            normed = (1 + gamma.float()[:, None]) * normed
        if weight is not None:
            normed = normed * weight.float()
        if beta is not None:
            normed = normed + beta.float()[:, None]
        return normed.to(x.dtype), total

    @staticmethod
    def shape(x: Tensor, *rest: Any) -> Shape:
        given = {name: tensor is not None for name, tensor in zip(OPTIONAL, rest, strict=False)}
        return Shape.of(x.shape[1], (), (), batch=len(x), dim=x.shape[2], **given, centered=rest[6])

    @staticmethod
    def outputs(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        return empty(x), x if residual is None else empty(x)

    def bytes(self, shape: Shape) -> float:
        return (4 if shape["residual"] else 2) * shape["batch"] * shape.tokens * shape["dim"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        batch, dim = shape["batch"], shape["dim"]
        # Values near sqrt(eps) and off centre, so that a backend which drops eps or the mean fails.
        x, residual = (make.normal(batch, shape.tokens, dim, std=2e-3) + 1e-3 for _ in range(2))
        gate, gamma, beta = make.normal(batch, 3 * dim, std=0.5).chunk(3, dim=1)
        tensors = zip(OPTIONAL, (residual, gate, make.normal(dim), gamma, beta), strict=True)
        return x, *(tensor if shape[name] else None for name, tensor in tensors), 1e-6, bool(shape["centered"])
