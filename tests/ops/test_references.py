"""The references that backends are held to, against the plainest loops in fp64."""

import pytest
import torch
import torch.nn.functional as F

from layersim.backends.pytorch import grouped_experts
from layersim.ops import OPS, Batch
from layersim.ops.batch import Layout
from layersim.spec.calls import Shape
from layersim.spec.request.workload import Piece
from tests.ops.compare import CPU, relative_error, sampler

LOG_DECAYS = {
    "sampled": lambda sampled: sampled,
    "none": torch.zeros_like,
    "strong": lambda sampled: torch.full_like(sampled, -60),
    "strong now and then": lambda sampled: sampled.index_fill(0, torch.arange(0, len(sampled), 9), -60),
}


def recurrence(q, k, v, log_decay, beta, state):
    """One sequence of the gated delta rule, a token at a time."""
    key_head = torch.arange(v.shape[1]) // (v.shape[1] // q.shape[1])
    q, k, outs = q[:, key_head], k[:, key_head], []
    for t in range(len(q)):
        state = state * log_decay[t].exp()[:, None, None]
        surprise = v[t] - torch.einsum("hvk,hk->hv", state, k[t])
        state = state + torch.einsum("h,hv,hk->hvk", beta[t], surprise, k[t])
        outs.append(torch.einsum("hvk,hk->hv", state, q[t]) / q.shape[2] ** 0.5)
    return torch.stack(outs), state


@pytest.mark.parametrize("decay", LOG_DECAYS)
@pytest.mark.parametrize("value_heads", [2, 6])
def test_gdn_equals_the_recurrence(decay, value_heads):
    lengths = (1, 63, 64, 65, 130)
    shape = Shape.of(sum(lengths), lengths, key_heads=2, value_heads=value_heads, key_dim=8, value_dim=12)
    q, k, v, log_decay, beta, states, batch = OPS["gdn"].sample(shape, sampler())
    inputs = q, k, v, LOG_DECAYS[decay](log_decay), beta
    assert states.all()
    by_sequence = zip(*(x.double().split(lengths) for x in inputs), states.double(), strict=True)
    outs, finals = zip(*(recurrence(*sequence) for sequence in by_sequence), strict=True)
    out, final = OPS["gdn"].reference(*inputs, states, batch)
    assert relative_error(out, torch.cat(outs)) < 1e-4
    assert relative_error(final, torch.stack(finals)) < 1e-4


@pytest.mark.parametrize("width", [2, 4])
def test_conv_equals_a_loop_and_keeps_the_last_inputs(width):
    # Sequence 0 is not in this pass, and must keep its slot.
    pieces = Piece(1, 9, 1), Piece(2, 0, 2), Piece(3, 4, 7), Piece(4, 0, 1), Piece(5, 3, 2)
    batch, make = Batch(pieces, Layout((16,) * 6), CPU), sampler()
    x, weight, cache = make.normal(13, 10)[:, :5], make.normal(5, width), make.normal(7, width - 1, 5)
    expected, expected_cache, tokens = [], cache.clone(), iter(x)
    for piece in pieces:
        window = list(cache[piece.sequence + 1] if piece.prefix else torch.zeros(width - 1, 5))
        for _ in range(piece.length):
            window.append(next(tokens))
            expected.append(F.silu(sum(weight[:, tap].double() * window[tap] for tap in range(width))))
            window.pop(0)
        expected_cache[piece.sequence + 1] = torch.stack(window)
    out = OPS["conv"].reference(x, weight, cache, batch)
    assert out.is_contiguous()
    assert relative_error(out, torch.stack(expected)) < 1e-5
    assert torch.equal(cache, expected_cache)


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([(0, 1), (0, 17), (0, 17), (0, 5)], id="no prefix"),
        pytest.param([(21, 6)], id="one prefix"),
        pytest.param([(15, 1), (0, 4), (3, 4), (3, 4), (17, 20)], id="ragged prefixes"),
    ],
)
def test_attention_after_a_prefix_equals_a_softmax_for_each_token(pieces):
    make, seqlens = sampler(), (7, *map(sum, pieces))
    layout = Layout(seqlens)
    q, k, v = ([make.normal(length, heads, 8) for length in seqlens] for heads in (6, 2, 2))
    cache = torch.full((layout.kv_rows, 2, 16), torch.nan)
    new = [Piece(sequence, *piece) for sequence, piece in enumerate(pieces, start=1)]
    earlier = [Piece(0, 0, 7), *(Piece(piece.sequence, 0, piece.prefix) for piece in new if piece.prefix)]
    for step in (earlier, new):
        batch = Batch(tuple(step), layout, CPU)
        packed = [torch.cat([x[p.sequence][p.prefix :][: p.length] for p in step]) for x in (q, k, v)]
        OPS["kv_cache"].reference(*packed[1:], cache, batch)
    expected = []
    for piece in new:
        queries, keys, values = (x[piece.sequence].double() for x in (q, k, v))
        keys, values = keys[:, [0, 0, 0, 1, 1, 1]], values[:, [0, 0, 0, 1, 1, 1]]
        for t in range(piece.prefix, piece.prefix + piece.length):
            scores = ((keys[: t + 1] * queries[t]).sum(-1, keepdim=True) / 8**0.5).exp()
            expected.append((scores * values[: t + 1]).sum(0) / scores.sum(0))
    assert relative_error(OPS["attention"].reference(*packed, cache, batch), torch.stack(expected)) < 1e-5


@pytest.mark.parametrize("moe", [OPS["moe"].reference, grouped_experts], ids=["reference", "grouped"])
@pytest.mark.parametrize(("first", "held"), [(0, 8), (0, 2), (2, 2), (6, 2)])
@pytest.mark.parametrize("tokens", [1, 19])
def test_moe_equals_a_loop_over_each_tokens_choices(moe, first, held, tokens):
    shape = Shape.of(tokens, hidden=16, width=8, experts=8, held=held, top_k=3)
    x, gate_up, down, weights, ids, *_ = OPS["moe"].sample(shape, sampler())
    expected = torch.zeros(tokens, 3, 16)
    for token, choices in enumerate(ids.tolist()):
        for choice, expert in enumerate(choices):
            if first <= expert < first + held:
                gate, up = (gate_up[expert - first] @ x[token]).chunk(2)
                expected[token, choice] = weights[token, choice] * down[expert - first] @ (F.silu(gate) * up)
    torch.testing.assert_close(moe(x, gate_up, down, weights, ids, first, 8), expected)
