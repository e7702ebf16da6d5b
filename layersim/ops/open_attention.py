"""Attention without a paged cache, as a robot model's stages use it, and the copy that joins rows to a prefix."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from layersim.ops.attention import ANY_KERNEL
from layersim.ops.base import BF16, Op, Sampler, empty, require_multiple
from layersim.spec.calls import Shape

MASK_ALIGNMENT = 16


def key_mask(like: Tensor, keys: int, seen: slice) -> Tensor:
    """[1, keys], to be added to the scores. It is a slice of an aligned row, which SDPA would otherwise copy it to."""
    mask = empty(like, 1, -(-keys // MASK_ALIGNMENT) * MASK_ALIGNMENT)[:, :keys]
    if not mask.is_meta:
        mask.fill_(-torch.inf)[:, seen] = 0
    return mask


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """`open_attention`, by whichever of SDPA's kernels are enabled."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).reshape(-1, q.shape[1] * q.shape[3])


class OpenAttention(Op):
    name, variant_of = "open_attention", "attention"
    tables = (3,)

    @staticmethod
    def reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """q [batch, rows, heads, head_dim] over k and v [batch, keys, kv_heads, head_dim], to [batch * rows, width].

        mask [1, keys] is added to the scores. `causal` needs as many keys as rows.
        """
        with sdpa_kernel(ANY_KERNEL):
            return attend(q, k, v, mask, causal)

    @staticmethod
    def shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Shape:
        batch, rows, heads, head_dim = q.shape
        sizes = {"heads": heads, "kv_heads": k.shape[2], "head_dim": head_dim}
        return Shape.of(rows, (), (), batch=batch, keys=k.shape[1], **sizes, masked=mask is not None, causal=causal)

    @staticmethod
    def outputs(q: Tensor, *rest: Any) -> Tensor:
        return empty(q, q.shape[0] * q.shape[1], q.shape[2] * q.shape[3])

    def flops(self, shape: Shape) -> float:
        keys = (shape["keys"] + 1) / 2 if shape["causal"] else shape["keys"]
        return 4 * shape["batch"] * shape["heads"] * shape["head_dim"] * shape.tokens * keys

    def bytes(self, shape: Shape) -> float:
        rows = shape.tokens * shape["heads"] + shape["keys"] * shape["kv_heads"]
        return 2 * shape["batch"] * rows * shape["head_dim"] * BF16

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """With few rows, the time is that of one pass over the keys."""
        return (shape["keys"] * shape["head_dim"],)

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        batch, dim, keys = shape["batch"], shape["head_dim"], shape.tokens if shape["causal"] else shape["keys"]
        q = make.normal(batch, shape.tokens, shape["heads"], dim, std=3)
        k, v = make.normal(batch, keys, 2 * shape["kv_heads"], dim).chunk(2, dim=2)
        require_multiple(shape, "heads", "kv_heads")
        return q, k, v, key_mask(q, keys, slice(keys // 2, None)) if shape["masked"] else None, bool(shape["causal"])


class Concat(Op):
    name = "concat"

    @staticmethod
    def reference(first: Tensor, second: Tensor) -> Tensor:
        """The rows of first, then those of second; each is [rows, width]."""
        return torch.cat([first, second])

    @staticmethod
    def shape(first: Tensor, second: Tensor) -> Shape:
        return Shape.of(len(first) + len(second), width=first.shape[1])

    @staticmethod
    def outputs(first: Tensor, second: Tensor) -> Tensor:
        return empty(first, len(first) + len(second), first.shape[1])

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["width"] * BF16

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        return make.normal(shape.tokens, shape["width"]).tensor_split([shape.tokens // 2])
