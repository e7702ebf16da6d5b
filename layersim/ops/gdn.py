"""The gated delta rule, and the glue that makes its inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Op, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.occupancy import makespan
from layersim.spec.calls import Shape
from layersim.spec.request.values import Values

CHUNK_TOKENS = 64
L2_EPS = 1e-6


def split_heads(qkv: Tensor, key_heads: int, key_dim: int, value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v, each [tokens, heads, dim]."""
    keys = key_heads * key_dim
    q, k, v = qkv.split([keys, keys, qkv.shape[1] - 2 * keys], dim=1)
    return q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (value_heads, -1))


def l2_normed(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).sum(-1, keepdim=True) + L2_EPS)).to(x.dtype)


def _heads(q: Tensor, v: Tensor) -> dict[str, int]:
    return {
        "key_heads": q.shape[1],
        "value_heads": v.shape[1],
        "key_dim": q.shape[2],
        "value_dim": v.shape[2],
    }


def qkv_channels(shape: Shape) -> int:
    return 2 * shape["key_heads"] * shape["key_dim"] + shape["value_heads"] * shape["value_dim"]


class GdnInputs(Op):
    name = "gdn_inputs"
    per_token = (0, 1)

    @staticmethod
    def reference(
        qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        """Splits qkv [tokens, channels], L2-normalises q and k, and makes gates of ba [tokens, 2 * heads].

        Returns the first five arguments of `gdn`, all contiguous.
        """
        q, k, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        b, a = ba.float().chunk(2, dim=1)
        log_decay = -a_log.float().exp() * F.softplus(a + dt_bias.float())
        return l2_normed(q), l2_normed(k), v.contiguous(), log_decay, b.sigmoid()

    @staticmethod
    def shape(qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int) -> Shape:
        q, _, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        return Shape.of(len(qkv), (), (), **_heads(q, v))

    @staticmethod
    def outputs(
        qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        gates = (empty(ba, len(ba), len(a_log), dtype=torch.float32) for _ in range(2))
        return *map(empty, split_heads(qkv, key_heads, key_dim, len(a_log))), *gates

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * (qkv_channels(shape) * BF16 + shape["value_heads"] * (BF16 + FP32))

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        heads = shape["value_heads"]
        qkv, ba = make.normal(shape.tokens, qkv_channels(shape)), make.normal(shape.tokens, 2 * heads)
        a_log = make.normal(heads, dtype=torch.float32)
        return qkv, ba, a_log, make.normal(heads), shape["key_heads"], shape["key_dim"]


class Gdn(Op):
    name = "gdn"
    consumes = (5,)
    sequential = True

    @staticmethod
    def reference(
        q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """For each token: S *= exp(log_decay); S += beta (v - S k) k^T; out = S q / sqrt(key_dim).

        q, k [tokens, key_heads, key_dim], already L2-normalised; v [tokens, value_heads, value_dim];
        log_decay, beta fp32 [tokens, value_heads]; state fp32 [sequences, value_heads, value_dim, key_dim].
        Consecutive value heads share a key head. Returns out, shaped like v, and the final states.
        """
        group = v.shape[1] // q.shape[1]
        q, k = (x.float().repeat_interleave(group, dim=1) for x in (q, k))
        inputs = q * q.shape[2] ** -0.5, k, v.float(), log_decay[..., None], beta[..., None]
        outs, states = zip(
            *(_scan(start, *(x[rows] for x in inputs)) for start, (_, rows) in zip(state, batch.spans(), strict=True)),
            strict=True,
        )
        return torch.cat(outs).to(v.dtype), torch.stack(states)

    @staticmethod
    def shape(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch) -> Shape:
        return Shape.of(len(q), batch.lengths, (), **_heads(q, v))

    @staticmethod
    def outputs(
        q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return empty(v), empty(state)

    def setting(self, values: Values) -> str:
        return values.gates

    def flops(self, shape: Shape) -> float:
        return 6 * shape.tokens * shape["value_heads"] * shape["key_dim"] * shape["value_dim"]

    def bytes(self, shape: Shape) -> float:
        values = shape["value_heads"] * shape["value_dim"]
        token_bytes = (qkv_channels(shape) + values) * BF16 + 2 * shape["value_heads"] * FP32
        return shape.tokens * token_bytes + 2 * len(shape.lengths) * values * shape["key_dim"] * FP32

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """A head of one sequence is serial work, so few heads or one long sequence leave the GPU part idle."""
        heads, chunks = shape["value_heads"], [-(-length // CHUNK_TOKENS) for length in shape.lengths]
        serial = (makespan(chunks, heads * split) / split for split in (1, 2, 4))
        # A head narrower than a tile still pays for the tile.
        keys, values = (max(CHUNK_TOKENS, shape[dim]) for dim in ("key_dim", "value_dim"))
        parallel = sum(chunks) * heads * values, len(chunks) * heads * values
        return *(keys * work for work in (*parallel, max(chunks))), *(keys * values * work for work in serial)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        """The rows, a state for each chunk, and one for each sequence."""
        heads, chunks = shape["value_heads"], sum(-(-length // CHUNK_TOKENS) for length in shape.lengths)
        state = heads * shape["key_dim"] * shape["value_dim"]
        rows = shape.tokens * qkv_channels(shape), shape.tokens * heads * shape["value_dim"]
        return *rows, chunks * state, len(shape.lengths) * state

    def place(self, shape: Shape) -> tuple[float, ...]:
        return shape.tokens, max(shape.lengths), len(shape.lengths) ** 0.5

    def sample(self, shape: Shape, make: Sampler) -> tuple[Any, ...]:
        tokens, heads, batch = shape.tokens, shape["value_heads"], make.batch(shape)
        q, k = (l2_normed(make.normal(tokens, shape["key_heads"], shape["key_dim"])) for _ in range(2))
        # Heads range from remembering thousands of tokens to forgetting within a few.
        log_decay = -make.uniform(tokens, heads) * torch.logspace(-3.5, 0, heads, device=make.device)
        state = make.normal(len(batch.pieces), heads, shape["value_dim"], shape["key_dim"], dtype=torch.float32)
        v = make.normal(tokens, heads, shape["value_dim"])
        require_multiple(shape, "value_heads", "key_heads")
        return q, k, v, log_decay, make.uniform(tokens, heads), state, batch


def _scan(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence, a chunk at a time. Each input is [tokens, heads, dim]."""
    tokens = len(inputs[0])
    q, k, v, log_decay, beta = (
        F.pad(x, (0, 0, 0, 0, 0, -tokens % CHUNK_TOKENS)).unflatten(0, (-1, CHUNK_TOKENS)).transpose(1, 2)
        for x in inputs
    )
    since_start = log_decay.cumsum(2)
    # Above the diagonal the differences are positive and would overflow.
    between = (since_start - since_start.mT).tril().exp().tril()
    # A token's correction depends on those before it in the chunk: a unit lower triangular system.
    system = (beta * k @ k.mT * between).tril(-1)
    sides = torch.cat([v, k * since_start.exp()], dim=-1) * beta
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    scores, reading = q @ k.mT * between, q * since_start.exp()
    whole = since_start[:, :, -1:]
    writing, kept = k * (whole - since_start).exp(), whole.exp()
    outs = []
    for chunk in range(len(q)):
        correction = from_values[chunk] - from_state[chunk] @ state.mT
        outs.append(reading[chunk] @ state.mT + scores[chunk] @ correction)
        state = state * kept[chunk] + correction.mT @ writing[chunk]
    return torch.cat(outs, dim=1).transpose(0, 1)[:tokens], state
