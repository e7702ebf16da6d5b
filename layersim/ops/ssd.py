"""Mamba2's state space duality scan."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layersim.ops.base import BF16, FP32, Arguments, Sampler, empty, require_multiple
from layersim.ops.batch import Batch
from layersim.ops.scan import Scan, decay_rates, for_each_value_head
from layersim.spec.calls import Shape

REFERENCE_CHUNK = 64


def projection_width(shape: Shape) -> int:
    """The width of the input projection, which dt is a slice of."""
    return 2 * (shape["heads"] * shape["head_dim"] + shape["groups"] * shape["state_dim"]) + shape["heads"]


class Ssd(Scan):
    name, decay_at, decay_is_rate, state_at = "ssd", 4, True, 7
    consumes, values_at = (7,), 0
    long_backward, most_profiled_tokens = True, 2048

    @staticmethod
    def reference(
        x: Tensor,
        b: Tensor,
        c: Tensor,
        dt: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        skip: Tensor,
        states: Tensor,
        batch: Batch,
        chunk_size: int,
    ) -> tuple[Tensor, Tensor]:
        """With step = softplus(dt + dt_bias): S = S exp(-exp(a_log) step) + step x b^T; out = S c + skip x.

        x [tokens, heads, head_dim], b and c [tokens, groups, state_dim] and dt [tokens, heads] are slices of wider
        rows. a_log, dt_bias and skip are [heads]; states is fp32 [sequences, heads, head_dim, state_dim].
        Consecutive heads share a group. `chunk_size` is for the kernels, and does not change the result.
        Returns out, shaped like x and contiguous, and the final states.
        """
        step = F.softplus(dt.float() + dt_bias)[..., None]
        inputs = step * x, b.float(), c.float(), -a_log.float().exp()[:, None] * step
        outs, finals = [], []
        for state, *sequence in zip(states, *(each.split(batch.lengths) for each in inputs), strict=True):
            for chunk in zip(*(each.split(REFERENCE_CHUNK) for each in sequence), strict=True):
                out, state = _advance(state, *chunk)
                outs.append(out)
            finals.append(state)
        return (torch.cat(outs) + skip.float()[:, None] * x).to(x.dtype).contiguous(), torch.stack(finals)

    def shape(self, x: Tensor, b: Tensor, *rest: Any) -> Shape:
        *_, batch, chunk_size = rest
        sizes = {"heads": x.shape[1], "head_dim": x.shape[2], "groups": b.shape[1], "state_dim": b.shape[2]}
        return Shape.of(len(x), batch.lengths, (), **sizes, chunk_size=chunk_size)

    def outputs(self, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        return empty(x), empty(rest[-3])

    def flops(self, shape: Shape) -> float:
        return 4 * shape.tokens * shape["heads"] * shape["head_dim"] * shape["state_dim"]

    def bytes(self, shape: Shape) -> float:
        state = shape["heads"] * shape["head_dim"] * shape["state_dim"]
        return shape.tokens * projection_width(shape) * BF16 + 2 * len(shape.lengths) * state * FP32

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        """The states between chunks, the scores within them, and the serial pass over the longest sequence."""
        size, inner = shape["chunk_size"], shape["heads"] * shape["head_dim"]
        chunks = [-(-length // size) for length in shape.lengths]
        state = inner * shape["state_dim"]
        return sum(chunks) * state, sum(chunks) * inner * size**2, max(chunks), len(chunks) * state

    def footprint(self, shape: Shape) -> tuple[float, ...]:
        states, *_, of_sequences = self.drivers(shape)
        return shape.tokens * projection_width(shape), states, of_sequences

    def sample(self, shape: Shape, make: Sampler) -> Arguments:
        tokens, heads, groups, batch = shape.tokens, shape["heads"], shape["groups"], make.batch(shape)
        require_multiple(shape, "heads", "groups")
        widths = [heads * shape["head_dim"], *[groups * shape["state_dim"]] * 2]
        x, b, c = make.normal(tokens, sum(widths), std=0.5).split(widths, dim=1)
        x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (groups, -1)), c.unflatten(1, (groups, -1))
        dt, a_log = make.normal(tokens, 2 * heads)[:, heads:], decay_rates(heads, make).log()
        # The skip term is large enough to show beside the scan's own output.
        dt_bias, skip = make.normal(heads) - 2, make.normal(heads, std=8)
        states = make.normal(len(batch.pieces), heads, shape["head_dim"], shape["state_dim"], dtype=torch.float32)
        return x, b, c, dt, a_log, dt_bias, skip, states, batch, shape["chunk_size"]


def _advance(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    x, b, c, log_decay = (for_each_value_head(each, len(state)).transpose(0, 1) for each in chunk)
    since_start = log_decay.cumsum(1)
    # Above the diagonal the differences are positive and would overflow.
    between = (since_start - since_start.mT).tril().exp().tril()
    out = (c * since_start.exp()) @ state.mT + (c @ b.mT * between) @ x
    return out.transpose(0, 1), state * since_start[:, -1:].exp() + x.mT @ (b * between[:, -1, :, None])
