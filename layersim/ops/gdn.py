"""The gated delta rule, and the op that makes its inputs."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.scan import CHUNK_TOKENS, DeltaRule, decay_rates, head_sizes, l2_normed, qkv_channels
from layersim.spec.calls import Shape
from layersim.spec.request.values import Values


def split_heads(qkv: Tensor, key_heads: int, key_dim: int, value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Splits the last axis into views of q, k and v, each [..., heads, dim]."""
    keys = key_heads * key_dim
    q, k, v = qkv.split([keys, keys, qkv.shape[-1] - 2 * keys], dim=-1)
    return q.unflatten(-1, (key_heads, -1)), k.unflatten(-1, (key_heads, -1)), v.unflatten(-1, (value_heads, -1))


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

    def shape(self, qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int) -> Shape:
        q, _, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        return self.sized(len(qkv), **head_sizes(q, v))

    def outputs(
        self, qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        gates = (empty(ba, len(ba), len(a_log), dtype=torch.float32) for _ in range(2))
        return *map(empty, split_heads(qkv, key_heads, key_dim, len(a_log))), *gates

    def bytes(self, shape: Shape) -> float:
        return 2 * shape.tokens * (qkv_channels(shape) * BF16 + shape["value_heads"] * (BF16 + FP32))

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        heads = shape["value_heads"]
        qkv, ba = make.normal(shape.tokens, qkv_channels(shape)), make.normal(shape.tokens, 2 * heads)
        a_log = make.normal(heads, dtype=torch.float32)
        return qkv, ba, a_log, make.normal(heads), shape["key_heads"], shape["key_dim"]


class Gdn(DeltaRule):
    name, decay_at, state_at = "gdn", 3, 5
    options: ClassVar[Mapping[str, int]] = {"l2_norm": False}
    """No model sets `l2_norm`. It is for benchmarks beside the mixers that normalise their own keys."""
    consumes: ClassVar[tuple[int, ...]] = (5,)
    long_backward, most_profiled_tokens = True, 4096

    @staticmethod
    def reference(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        state: Tensor,
        batch: Batch,
        l2_norm: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """For each token: S *= exp(log_decay); S += beta (v - S k) k^T; out = S q / sqrt(key_dim).

        q, k [tokens, key_heads, key_dim], already L2-normalised; v [tokens, value_heads, value_dim];
        log_decay, beta fp32 [tokens, value_heads]; state fp32 [sequences, value_heads, value_dim, key_dim].
        Consecutive value heads share a key head. Returns out, shaped like v, and the final states.
        If `l2_norm` is passed, q and k are not yet normalised, and the op does that first.
        """
        if l2_norm:
            q, k = l2_normed(q), l2_normed(k)
        group = v.shape[1] // q.shape[1]
        q, k = (x.float().repeat_interleave(group, dim=1) for x in (q, k))
        inputs = q * q.shape[2] ** -0.5, k, v.float(), log_decay[..., None], beta[..., None]
        outs, states = zip(
            *(_scan(start, *(x[rows] for x in inputs)) for start, (_, rows) in zip(state, batch.spans(), strict=True)),
            strict=True,
        )
        return torch.cat(outs).to(v.dtype), torch.stack(states)

    def shape(self, *args: Any, **unused: Any) -> Shape:
        q, _, v, _, _, _, batch, *l2_norm = args
        return self.sized(len(q), batch.lengths, **head_sizes(q, v), l2_norm=any(l2_norm))

    def setting(self, values: Values) -> str:
        return values.gates

    def gate_bytes(self, shape: Shape) -> int:
        return 2 * shape["value_heads"] * FP32

    def allowed_error(self, shape: Shape) -> float:
        """Only a kernel that normalises q and k has to round them."""
        return self.tolerance if shape.get("l2_norm", 0) else Op.tolerance

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        return -make.uniform(len(k), heads) * decay_rates(heads, make), make.uniform(len(k), heads)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        q, k, *rest = super().sample(shape, make)
        return (q, k, *rest, True) if shape.get("l2_norm", 0) else (l2_normed(q), l2_normed(k), *rest)

    def timed_sample(self, shape: Shape, make: Sampler, values: Values) -> Arguments:
        """Draws the gates of a model's block. `mixed` is FlashQLA's benchmark: a quarter of the heads never forget."""
        args, heads = self.sample(shape, make), shape["value_heads"]
        a, b = (make.normal(shape.tokens, heads, dtype=torch.float32) for _ in range(2))
        if values.gates == "init":
            log_decay = -make.uniform(heads, low=0.01, high=16) * F.softplus(a - 4)
        else:
            log_decay = F.logsigmoid(a) / 16
            log_decay[:, : lasting_heads(values.gates, heads)] = 0
        return *args[:3], log_decay, b.sigmoid(), *args[5:]


def lasting_heads(gates: str, heads: int) -> int:
    """How many of the heads never forget under this `--gates` setting."""
    return {"decaying": 0, "mixed": -(-heads // 4), "none": heads}[gates]


class RowGdnInputs(Op):
    """`gdn_inputs` as transformers computes it, with a batch axis and a projection for each gate."""

    name, variant_of = "row_gdn_inputs", "gdn_inputs"

    @staticmethod
    def reference(
        qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        """The first five arguments of `row_gdn`, of qkv [rows, length, channels] and b, a [rows, length, heads]."""
        q, k, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        beta, log_decay = b.sigmoid(), -a_log.float().exp() * F.softplus(a.float() + dt_bias)
        if (group := len(a_log) // key_heads) > 1:
            q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        return q, k, v, log_decay, beta

    def shape(
        self, qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> Shape:
        q, _, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        return self.sized(qkv.shape[0] * qkv.shape[1], **head_sizes(q, v))

    def outputs(
        self, qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
    ) -> tuple[Tensor, ...]:
        q, k, v = split_heads(qkv, key_heads, key_dim, len(a_log))
        if len(a_log) > key_heads:
            q, k = (empty(qkv, *a.shape, key_dim) for _ in range(2))
        return q, k, v, empty(a, dtype=torch.float32), empty(b)

    def bytes(self, shape: Shape) -> float:
        """q, k and v stay views, unless the key heads must be repeated."""
        keys, heads = shape["key_heads"], shape["value_heads"]
        repeated = 2 * (keys + heads) * shape["key_dim"] * (heads > keys)
        return shape.tokens * ((repeated + 3 * heads) * BF16 + heads * FP32)

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The backward pass joins the gradients of q, k and v."""
        return (shape.tokens * qkv_channels(shape),)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        return self.bytes(shape), *self.drivers(shape)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        heads = shape["value_heads"]
        qkv = make.normal(1, qkv_channels(shape), shape.tokens).mT
        b, a = (make.normal(1, shape.tokens, heads) for _ in range(2))
        require_multiple(shape, "value_heads", "key_heads")
        return qkv, b, a, make.normal(heads), make.normal(heads), shape["key_heads"], shape["key_dim"]


class RowGdn(DeltaRule):
    """The gated delta rule as transformers calls it, with a batch axis."""

    name, variant_of, decay_at = "row_gdn", "gdn", 3
    long_backward, most_profiled_tokens = True, 4096
    setting, gate_bytes, sample_gates = Gdn.setting, Gdn.gate_bytes, Gdn.sample_gates

    @staticmethod
    def reference(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Tensor:
        """`gdn` with `l2_norm`, from states of zero. It returns no states.

        The tensors are [rows, length, ...], as `batch.in_rows` gives, and may have any strides.
        """
        state = log_decay.new_zeros(len(batch.lengths), *v.shape[2:], k.shape[3])
        q, k, flat_v, log_decay, beta = (x.flatten(0, 1) for x in (q, k, v, log_decay, beta.float()))
        return Gdn.reference(q, k, flat_v, log_decay, beta, state, batch, True)[0].reshape(v.shape)

    def shape(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, batch: Batch) -> Shape:
        return self.sized(batch.tokens, batch.lengths, **head_sizes(q, v))

    def outputs(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        return empty(v)

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        *inputs, beta, _, batch = super().sample(shape, make)
        return *map(batch.in_rows, (*inputs, beta.to(make.dtype))), batch

    def comparable(self, args: Arguments, result: Any) -> tuple[Tensor | None, ...]:
        return (result.flatten(0, 1),)


def _scan(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Scans one sequence, a chunk at a time. Each input is [tokens, heads, dim]."""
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
