"""Softmax attention: causal over a paged KV cache with its output gate, and a robot model's without a cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layersim.ops.base import BF16, Arguments, Op, Rowwise, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.fp8.quantize import E4M3, to_e4m3
from layersim.spec.calls import Shape

QUERY_TILE = 128
FP8_TOLERANCE = 0.04
"""Rounding the softmax's weights to FP8 alone gives about 0.025."""
MASK_ALIGNMENT, CHANNEL_ALIGNMENT = 16, 8
ANY_KERNEL = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def with_prefixes(k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Packed keys and values of the whole sequences so far, for kernels that cannot follow pages."""
    if len(k) == batch.tokens and not any(batch.prefixes):
        return k, v
    if len(k) > batch.tokens:
        spans = [(batch.kv_start(piece), piece.prefix + piece.length) for piece in batch.pieces]
        keys, values = (torch.cat([x.narrow(0, *span) for span in spans]) for x in (k, v))
        return keys, values
    if len(batch.pieces) == 1:
        rows = cache.narrow(0, batch.kv_start(batch.pieces[0]), batch.kv_lengths[0])
    else:
        rows = cache[batch.all_kv_rows]
    keys, values = rows.to(k.dtype).chunk(2, dim=-1)
    return keys, values


def by_equal_lengths(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch
) -> Tensor:
    """Serves packed sequences with a kernel that takes [batch, heads, tokens, dim]."""
    k, v = with_prefixes(k, v, cache, batch)
    counts = [(len(list(same)), *key) for key, same in groupby(zip(batch.lengths, batch.kv_lengths, strict=True))]
    q_rows, kv_rows = [n * length for n, length, _ in counts], [n * length for n, _, length in counts]
    outs = [
        attend(*(x.unflatten(0, (n, -1)).transpose(1, 2) for x in group)).transpose(1, 2).flatten(0, 1)
        for (n, _, _), *group in zip(counts, q.split(q_rows), k.split(kv_rows), v.split(kv_rows), strict=True)
    ]
    return outs[0].contiguous() if len(outs) == 1 else torch.cat(outs)


def attend_causally(
    q: Tensor, k: Tensor, v: Tensor, window: int = 0, sinks: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Takes [batch, heads, tokens, dim]. The queries are those of the last tokens."""
    new, seen = q.shape[2], k.shape[2]
    if new == seen and not window and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    # `is_causal` aligns to the top left, which is wrong after a prefix.
    mask = torch.ones(new, seen, dtype=torch.bool, device=q.device).tril(seen - new)
    mask = mask.triu(seen - new - window + 1) if window else mask
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    return _attend_with_sinks(q, k, v, mask, sinks, scale or q.shape[3] ** -0.5)


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """A further key with a value of zero reads the sink from a further channel of q, so no scores are stored."""
    dim, logits = q.shape[3], sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    q = torch.cat([q, F.pad(logits, (0, CHANNEL_ALIGNMENT - 1))], dim=3)
    k, v = (F.pad(x, (0, CHANNEL_ALIGNMENT, 0, 1)) for x in (k, v))
    k[:, :, -1, dim] = 1 / scale
    return F.scaled_dot_product_attention(q, k, v, F.pad(mask, (0, 1), value=True), scale=scale)[..., :dim]


def visible_prefixes(shape: Shape) -> tuple[int, ...]:
    """The cached tokens of each sequence that its new tokens attend to."""
    window = shape.get("window", 0)
    return tuple(min(prefix, window - 1) for prefix in shape.prefixes) if window else shape.prefixes


def attended_pairs(shape: Shape) -> float:
    """The pairs of a query and a key that one head scores."""
    window, total = shape.get("window", 0), 0.0
    for length, prefix in zip(shape.lengths, shape.prefixes, strict=True):
        growing = min(length, max(0, window - prefix)) if window else length
        total += growing * (prefix + (growing + 1) / 2) + (length - growing) * window
    return total


def sample_window_and_sinks(shape: Shape, make: Sampler) -> Arguments:
    """The sinks are about as large as the largest scores, so that a backend which drops them fails."""
    if shape.get("sinks", 0):
        return shape.get("window", 0), make.normal(shape["heads"], std=2) + 8
    return (shape["window"],) if shape.get("window", 0) else ()


def kv_value_bytes(shape: Shape) -> int:
    return 1 if shape.get("kv_fp8", 0) else BF16


def as_cached(x: Tensor, shape: Shape) -> Tensor:
    """Rounds a sample to values that the cache can hold, so that a check does not count that rounding as an error."""
    return to_e4m3(x).to(x.dtype) if shape.get("kv_fp8", 0) else x


def sample_cache(shape: Shape, make: Sampler, batch: Batch) -> Tensor:
    cache = make.normal(batch.layout.kv_rows, shape["kv_heads"], 2 * shape["head_dim"])
    return to_e4m3(cache) if shape.get("kv_fp8", 0) else cache


def _keys_and_cache(shape: Shape, make: Sampler) -> tuple[Tensor, Tensor, Tensor, Batch]:
    kv_heads, dim, batch = shape["kv_heads"], shape["head_dim"], make.batch(shape)
    k = as_cached(make.normal(shape.tokens, kv_heads, dim), shape)
    v = as_cached(make.normal(shape.tokens, 3 * kv_heads, dim), shape)[:, -kv_heads:]
    return k, v, sample_cache(shape, make, batch), batch


class KvCache(Op):
    name = "kv_cache"
    options: ClassVar = {"kv_fp8": False}
    updates = (2,)
    sequential = True

    @staticmethod
    def reference(k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> None:
        """Writes k and v [tokens, kv_heads, head_dim] to `batch.new_kv_rows` of the cache.

        cache is [rows, kv_heads, 2 * head_dim], a key and then its value, as vLLM lays it out. With `kv_fp8` it is
        float8_e4m3fn, with a scale of 1.
        """
        rows = torch.cat([k, v], dim=-1).detach()
        cache[batch.new_kv_rows] = to_e4m3(rows) if cache.dtype == E4M3 else rows

    def shape(self, k: Tensor, v: Tensor, cache: Tensor, batch: Batch) -> Shape:
        return self.sized(len(k), kv_heads=k.shape[1], head_dim=k.shape[2], kv_fp8=cache.dtype == E4M3)

    def outputs(self, *args: Any) -> None:
        return None

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * shape["kv_heads"] * shape["head_dim"] * (BF16 + kv_value_bytes(shape))

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        return _keys_and_cache(shape, make)


class Attention(Op):
    name = "attention"
    options: ClassVar = {"kv_fp8": False, "window": 0, "sinks": False, "gathered": False}
    sequential = mixer = slow_to_check = long_backward = True

    @staticmethod
    def reference(
        q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, window: int = 0, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention of q [tokens, heads, head_dim] over each sequence's prefix and new tokens.

        k and v [tokens, kv_heads, head_dim] are the new tokens'; `kv_cache` has already added them to cache.
        The scale is 1 / sqrt(head_dim). The result is shaped like q. With `kv_fp8`, q and the softmax's weights may be
        rounded to FP8 too.

        With a `window`, a token sees that many keys, its own included. sinks [heads] are logits that join each softmax
        and have no value.

        In training with `--cp`, k and v are `gathered`: they have the rows that a cache would have, and cache has none.
        """
        # Importing vLLM turns cuDNN's attention off for the whole process.
        with sdpa_kernel(ANY_KERNEL):
            return by_equal_lengths(partial(attend_causally, window=window, sinks=sinks), q, k, v, cache, batch)

    def shape(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, window: int = 0, sinks: Tensor | None = None
    ) -> Shape:
        sizes = {"heads": q.shape[1], "kv_heads": k.shape[1], "head_dim": q.shape[2], "kv_fp8": cache.dtype == E4M3}
        sizes |= {"window": window, "sinks": sinks is not None, "gathered": len(k) > len(q)}
        return replace(self.sized(len(q), batch.lengths, **sizes), prefixes=batch.prefixes)

    def sizes(self, shape: Shape) -> dict[str, int]:
        """Gathered keys differ from cached ones only in where they lie, so estimates treat the two alike."""
        return {name: size for name, size in super().sizes(shape).items() if name != "gathered"}

    def case(self, shape: Shape) -> tuple[str, ...]:
        return tuple(name for name in super().case(shape) if name != "gathered")

    def allowed_error(self, shape: Shape) -> float:
        return FP8_TOLERANCE if shape.get("kv_fp8", 0) else self.tolerance

    def arithmetic(self, shape: Shape) -> float:
        return self.flops(shape) / (1 + shape.get("kv_fp8", 0))

    def flops(self, shape: Shape) -> float:
        return 4 * shape["heads"] * shape["head_dim"] * attended_pairs(shape)

    def bytes(self, shape: Shape) -> float:
        keys = (sum(shape.lengths) + sum(visible_prefixes(shape))) * shape["kv_heads"]
        return 2 * (shape.tokens * shape["heads"] * BF16 + keys * kv_value_bytes(shape)) * shape["head_dim"]

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The query tiles, the longest run of keys for one tile, and the launches of a kernel without varlen."""
        tiles = sum(-(-length // QUERY_TILE) for length in shape.lengths) * shape["heads"]
        keys = [sum(piece) for piece in zip(shape.lengths, shape.prefixes, strict=True)]
        longest = min(max(keys), shape["window"] + QUERY_TILE) if shape.get("window", 0) else max(keys)
        return tiles * shape["head_dim"], longest * shape["head_dim"], len(list(groupby(keys)))

    def place(self, shape: Shape) -> tuple[float, ...]:
        keys_per_query = self.flops(shape) / (4 * shape["heads"] * shape["head_dim"] * shape.tokens)
        return shape.tokens, keys_per_query, (1 + sum(visible_prefixes(shape)) / shape.tokens) ** 0.5

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        keys_and_cache = _keys_and_cache(shape, make)
        KvCache.reference(*keys_and_cache)
        require_multiple(shape, "heads", "kv_heads")
        # Sharp weights, so that a mask that is off by one shows in long sequences too.
        q = as_cached(make.normal(shape.tokens, shape["heads"], shape["head_dim"], std=3), shape)
        if shape.get("gathered", 0):
            _, _, cache, batch = keys_and_cache
            return q, *cache.chunk(2, dim=-1), cache[:0].clone(), batch, *sample_window_and_sinks(shape, make)
        return q, *keys_and_cache, *sample_window_and_sinks(shape, make)


class AttentionGate(Rowwise):
    name, axes, inputs = "attention_gate", ("heads", "head_dim"), 2
    per_token = (0, 1)

    @staticmethod
    def reference(x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), each [tokens, heads, head_dim]."""
        return x * torch.sigmoid(gate)


def key_mask(like: Tensor, keys: int, seen: slice) -> Tensor:
    """A mask [1, keys] to add to the scores. It is a slice of an aligned row, because SDPA copies any other mask."""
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

    def shape(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Shape:
        batch, rows, heads, head_dim = q.shape
        sizes = {"heads": heads, "kv_heads": k.shape[2], "head_dim": head_dim}
        return Shape.of(rows, (), (), batch=batch, keys=k.shape[1], **sizes, masked=mask is not None, causal=causal)

    def outputs(self, q: Tensor, *rest: Any) -> Tensor:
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

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        """If `keys` is not given, the rows attend to themselves."""
        batch, dim = shape["batch"], shape["head_dim"]
        keys = shape.tokens if shape["causal"] else shape.get("keys", shape.tokens)
        q = make.normal(batch, shape.tokens, shape["heads"], dim, std=3)
        k, v = make.normal(batch, keys, 2 * shape["kv_heads"], dim).chunk(2, dim=2)
        require_multiple(shape, "heads", "kv_heads")
        return q, k, v, key_mask(q, keys, slice(keys // 2, None)) if shape["masked"] else None, bool(shape["causal"])
