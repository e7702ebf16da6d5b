"""What the linear mixers' scans share, and the recurrence that KDA, Comba and DPLR are cases of."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Op, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.occupancy import makespan
from layersim.spec.calls import Shape

CHUNK_TOKENS = 64
"""The chunk of the libraries' delta rule kernels."""
LOW_RANK_CHUNK = 32
"""The chunk of `low_rank_scan`. It is small because a chunk needs [tokens, tokens, key_dim] values for each head."""
L2_EPS = 1e-6
FASTEST_RATE = 16
"""The largest exp(A_log) that a model starts with. Within a chunk, exp(-decay) then overflows fp32."""


def l2_normed(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).sum(-1, keepdim=True) + L2_EPS)).to(x.dtype)


def head_sizes(q: Tensor, v: Tensor) -> dict[str, int]:
    return {"key_heads": q.shape[-2], "value_heads": v.shape[-2], "key_dim": q.shape[-1], "value_dim": v.shape[-1]}


def qkv_channels(shape: Shape) -> int:
    return 2 * shape["key_heads"] * shape["key_dim"] + shape["value_heads"] * shape["value_dim"]


def for_each_value_head(x: Tensor, heads: int) -> Tensor:
    """Consecutive value heads share a key head."""
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def decay_rates(heads: int, make: Sampler) -> Tensor:
    """Rates for samples, whose heads range from remembering thousands of tokens to forgetting within a few."""
    return torch.logspace(-3.5, 0, heads, device=make.device)


class Scan(Op):
    """A recurrence over each sequence. It returns its output and final states, and may overwrite the initial states."""

    sequential = mixer = slow_to_check = True
    most_profiled_tokens = 1024
    state_at: ClassVar[int]
    """The position of the states among the arguments. The batch follows them."""
    values_at: ClassVar[int] = 2
    """The position of the values that it writes to the state."""
    decay_at: ClassVar[int]
    """The position of the log decay or, with `decay_is_rate`, of A_log."""
    decay_is_rate: ClassVar[bool] = False

    def outputs(self, *args: Any, **unused: Any) -> Any:
        return empty(args[2]), empty(args[self.state_at])

    def place(self, shape: Shape) -> tuple[float, ...]:
        return shape.tokens, max(shape.lengths), len(shape.lengths) ** 0.5

    def least_log_decay(self, args: Arguments) -> float:
        return -FASTEST_RATE

    def with_strong_decay(self, args: Arguments) -> Arguments:
        old = args[self.decay_at]
        share = torch.rand(old.shape, device=old.device, generator=torch.Generator(old.device).manual_seed(2))
        new = (1 + (FASTEST_RATE - 1) * share).log() if self.decay_is_rate else self.least_log_decay(args) * share
        return *args[: self.decay_at], new.to(old.dtype), *args[self.decay_at + 1 :]


class DeltaRule(Scan):
    """A scan whose arguments are q, k and v, then its gates, then the states and the batch."""

    tolerance = 0.02
    """Kernels round the normalised keys, the solved system and each chunk's state to bf16."""

    def shape(self, *args: Any, **unused: Any) -> Shape:
        return self.sized(len(args[0]), args[self.state_at + 1].lengths, **head_sizes(args[0], args[2]))

    def flops(self, shape: Shape) -> float:
        return 6 * shape.tokens * shape["value_heads"] * shape["key_dim"] * shape["value_dim"]

    def bytes(self, shape: Shape) -> float:
        values = shape["value_heads"] * shape["value_dim"]
        token_bytes = 2 * (shape["key_heads"] * shape["key_dim"] + values) * BF16 + self.gate_bytes(shape)
        return shape.tokens * token_bytes + 2 * len(shape.lengths) * values * shape["key_dim"] * FP32

    def gate_bytes(self, shape: Shape) -> int:
        """The bytes of one token's inputs other than q, k and v."""
        raise NotImplementedError

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """A head of one sequence is serial work, so few heads or one long sequence leave the GPU part idle."""
        heads, chunks = shape["value_heads"], [-(-length // CHUNK_TOKENS) for length in shape.lengths]
        serial = (makespan(chunks, heads * split) / split for split in (1, 2, 4))
        # A head narrower than a tile still pays for the tile.
        keys, values = (max(CHUNK_TOKENS, shape[dim]) for dim in ("key_dim", "value_dim"))
        parallel = sum(chunks) * heads * values, len(chunks) * heads * values
        return *(keys * work for work in (*parallel, max(chunks))), *(keys * values * work for work in serial)

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        """The input rows, the output rows, a state for each chunk, and a state for each sequence."""
        heads, chunks = shape["value_heads"], sum(-(-length // CHUNK_TOKENS) for length in shape.lengths)
        state = heads * shape["key_dim"] * shape["value_dim"]
        rows = shape.tokens * qkv_channels(shape), shape.tokens * heads * shape["value_dim"]
        return *rows, chunks * state, len(shape.lengths) * state

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        tokens, heads, batch = shape.tokens, shape["value_heads"], make.batch(shape)
        q, k = (make.normal(tokens, shape["key_heads"], shape["key_dim"]) for _ in range(2))
        state = make.normal(len(batch.pieces), heads, shape["value_dim"], shape["key_dim"], dtype=torch.float32)
        require_multiple(shape, "value_heads", "key_heads")
        return q, k, make.normal(tokens, heads, shape["value_dim"]), *self.sample_gates(k, heads, make), state, batch

    def sample_gates(self, k: Tensor, heads: int, make: Sampler) -> tuple[Tensor, ...]:
        raise NotImplementedError


def low_rank_scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, log_decay: Tensor, states: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    """For each token: S = S exp(log_decay) + (S a) b^T + v k^T; out = S q. In fp32.

    The inputs are [tokens, heads, dim], where log_decay's dim is key_dim or 1.
    states is [sequences, heads, value_dim, key_dim].
    """
    inputs = [x.float().transpose(0, 1).split(batch.lengths, dim=1) for x in (q, k, v, a, b, log_decay)]
    outs, finals = [], []
    for state, *sequence in zip(states, *inputs, strict=True):
        for chunk in zip(*(x.split(LOW_RANK_CHUNK, dim=1) for x in sequence), strict=True):
            out, state = _advance(state, *chunk)
            outs.append(out.transpose(0, 1))
        finals.append(state)
    return torch.cat(outs).contiguous(), torch.stack(finals)


def _advance(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, a, b, log_decay = chunk
    tokens = q.shape[1]
    # Row t + 1 is the decay up to and including token t. `a` reads the state a token earlier than q does.
    since_start = F.pad(log_decay.cumsum(1), (0, 0, 1, 0))
    unwritten = torch.ones(tokens + 1, tokens, dtype=torch.bool, device=q.device).triu()[..., None]
    between = (since_start[:, :, None] - since_start[:, None, 1:]).masked_fill(unwritten, -torch.inf).exp()
    kept, via_k, via_b = since_start.exp(), between * k[:, None], between * b[:, None]

    def scores(reader: Tensor, written: Tensor) -> Tensor:
        return (written @ reader[..., None])[..., 0]

    # What a token reads with `a` depends on what earlier ones read: a unit lower triangular system.
    known = (a * kept[:, :-1]) @ state.mT + scores(a, via_k[:, :-1]) @ v
    read = torch.linalg.solve_triangular(-scores(a, via_b[:, :-1]), known, upper=False, unitriangular=True)
    out = (q * kept[:, 1:]) @ state.mT + scores(q, via_k[:, 1:]) @ v + scores(q, via_b[:, 1:]) @ read
    return out, state * kept[:, -1:] + v.mT @ via_k[:, -1] + read.mT @ via_b[:, -1]
