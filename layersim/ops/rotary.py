"""What attention does to q and k before it attends: split off the gate, norm each head, rotate."""

from typing import Any

import torch
from torch import Tensor

from layersim.ops.base import BF16, Arguments, Op, Sampler, empty, require_at_most
from layersim.ops.norm import norm_scale, rms_normed
from layersim.spec.calls import Shape


def rotary_table(frequencies: Tensor, positions: int, magnitude: float = 1.0) -> Tensor:
    """fp32 [positions, rotary_dim]: cosines, then sines."""
    angles = torch.outer(torch.arange(positions, device=frequencies.device).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude


def split_gate(q_gate: Tensor, head_dim: int) -> tuple[Tensor, Tensor | None]:
    if q_gate.shape[2] == head_dim:
        return q_gate, None
    return q_gate[..., :head_dim], q_gate[..., head_dim:]


class Rotary(Op):
    name = "rotary"
    consumes = (0, 1)
    per_token = (0, 1, 2)
    tables = (2, 3)

    @staticmethod
    def reference(
        q_gate: Tensor,
        k: Tensor,
        positions: Tensor,
        table: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        zero_centered: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns q, k and the output gate, each [tokens, heads, head_dim]. The gate may be a view.

        q_gate's heads are twice as wide if a gate follows q. Without weights there is no norm. table is
        [positions, rotary_dim], cosines first; channel i pairs with i + rotary_dim / 2.
        """
        q, gate = split_gate(q_gate, k.shape[2])
        cos, sin = table[positions, None].float().chunk(2, dim=-1)
        half = table.shape[1] // 2

        def turned(x: Tensor, weight: Tensor | None) -> Tensor:
            wide = x.float() if weight is None else rms_normed(x, eps) * norm_scale(weight, zero_centered)
            first, second, rest = wide.split([half, half, x.shape[2] - 2 * half], dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)

        return turned(q, q_weight), turned(k, k_weight), gate

    def shape(self, *args: Any) -> Shape:
        q_gate, k, _, table, q_weight, _, _, zero_centered = args
        sizes = {"heads": q_gate.shape[1], "kv_heads": k.shape[1], "head_dim": k.shape[2], "rotary_dim": table.shape[1]}
        gated, normed = q_gate.shape[2] > k.shape[2], q_weight is not None
        return self.sized(len(k), **sizes, gated=gated, normed=normed, zero_centered=zero_centered)

    def outputs(self, q_gate: Tensor, k: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        q, gate = split_gate(q_gate, k.shape[2])
        return empty(q), empty(k), gate

    def bytes(self, shape: Shape) -> float:
        touched = shape["head_dim"] if shape["normed"] else shape["rotary_dim"]
        return 2 * shape.tokens * (shape["heads"] + shape["kv_heads"]) * touched * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        return (shape.tokens * (shape["heads"] + shape["kv_heads"]) * shape["head_dim"],)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        heads, kv_heads, dim = shape["heads"], shape["kv_heads"], shape["head_dim"]
        widths = [heads * dim * (1 + shape["gated"]), kv_heads * dim, kv_heads * dim]
        q_gate, k, _ = make.normal(shape.tokens, sum(widths), std=3).split(widths, dim=1)
        table = rotary_table(make.uniform(shape["rotary_dim"] // 2), 4096).to(make.dtype)
        weights = (make.normal(dim, std=0.5) if shape["normed"] else None for _ in range(2))
        positions = make.uniform(shape.tokens, high=4095).long()
        q_gate, k = q_gate.unflatten(1, (heads, -1)), k.unflatten(1, (kv_heads, -1))
        require_at_most(shape, "rotary_dim", "head_dim")
        return q_gate, k, positions, table, *weights, 1e-6, bool(shape["zero_centered"])
