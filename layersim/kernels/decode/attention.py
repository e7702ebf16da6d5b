"""Attention of one new token for each sequence. Programs share a sequence's keys, and a second launch joins them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from layersim.kernels.decode.tiles import attention_parts
from layersim.kernels.launch import power_of_two, require, sizes

LOG2_E = 1.4426950408889634
KEYS = 32
STAGES = 5
"""The page table takes half of them, which leaves two blocks of keys in flight."""


@triton.jit(do_not_specialize=["table_stride", "parts"])
def layersim_attend_part(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    means: tl.tensor,
    log_sums: tl.tensor,
    table_stride: int,
    parts: int,
    scale: float,
    Q_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Takes every `parts`-th block of keys, so that the grid does not depend on the lengths."""
    part, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    member, column = tl.arange(0, QUERIES), tl.arange(0, DIM)[None, :]
    head, length = kv_head * GROUP + member, tl.load(lengths + sequence)
    queries = tl.load(q + sequence * Q_STRIDE + head[:, None] * Q_HEAD_STRIDE + column, member[:, None] < GROUP, 0.0)
    largest, total = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    for start in range(part * KEYS, length, parts * KEYS):
        key = start + tl.arange(0, KEYS)
        page = tl.load(table + sequence * table_stride + key // PAGE, key < length, 0).to(tl.int64)
        rows = cache + ((page * PAGE + key % PAGE) * KV_HEADS + kv_head)[:, None] * (2 * DIM) + column
        keys, values = tl.load(rows, key[:, None] < length, 0.0), tl.load(rows + DIM, key[:, None] < length, 0.0)
        scores = tl.where(key[None, :] < length, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        higher = tl.maximum(largest, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - higher[:, None]), tl.exp2(largest - higher)
        mixed = tl.dot(shares.to(values.dtype), values, mixed * kept[:, None])
        largest, total = higher, total * kept + tl.sum(shares, 1)
    # Only a part without keys has a total below 1. Its logarithm stays -inf, so it counts for nothing.
    place, total = (sequence * KV_HEADS * GROUP + head) * parts + part, tl.maximum(total, 1.0)
    tl.store(log_sums + place, largest + tl.log2(total), member < GROUP)
    tl.store(means + place[:, None] * DIM + column, mixed * (1.0 / total)[:, None], member[:, None] < GROUP)


@triton.jit(do_not_specialize=["parts"])
def layersim_attend_join(
    means: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    parts: int,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.arange(0, PARTS)
    logs = tl.load(log_sums + row * parts + part, part < parts, -float("inf"))
    values = tl.load(means + (row * parts + part[:, None]) * DIM + column[None, :], part[:, None] < parts, 0.0)
    shares = tl.exp2(logs - tl.max(logs, 0))
    tl.store(out + row * DIM + column, tl.sum(values * shares[:, None], 0) / tl.sum(shares, 0))


def attention(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, page: int) -> Tensor:
    """q [sequences, heads, dim] attends to the first `lengths` rows of each sequence's pages in `table`.

    cache is [rows, kv_heads, 2 * dim], a key and then its value. No length may be 0.
    """
    (sequences, heads, dim), (rows, kv_heads, _) = sizes("q", q, 3), sizes("cache", cache, 3)
    strides = require("q", q, (sequences, heads, dim))[:2]
    require("cache", cache, (rows, kv_heads, 2 * dim), dense=True)
    require("lengths", lengths, (sequences,), torch.int32, dense=True)
    table_stride = require("table", table, (sequences, table.shape[1]), torch.int32)[0]
    parts = attention_parts(sequences * kv_heads)
    means = q.new_empty(sequences, heads, parts, dim, dtype=torch.float32)
    log_sums, out, group = means.new_empty(means.shape[:3]), q.new_empty(q.shape), heads // kv_heads
    constants = *strides, kv_heads, group, dim, page, max(power_of_two(group), 16), KEYS
    layersim_attend_part[parts, kv_heads, sequences](
        *(q, cache, table, lengths, means, log_sums, table_stride, parts, dim**-0.5 * LOG2_E, *constants),
        num_stages=STAGES,
    )
    most = 8 if parts <= 8 else 32 if parts <= 32 else 128
    columns = min(dim, 2048 // most)
    layersim_attend_join[sequences * heads, dim // columns](means, log_sums, out, parts, dim, most, columns)
    return out
