"""Whatever length runs first, an autotuned kernel's first launch is at a fixed one."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from layersim.backends.fla import glue, scans
from layersim.backends.inductor import Compiled
from layersim.backends.tuning import TUNING_TOKENS, tuned_at
from layersim.ops import OPS
from layersim.spec.calls import Shape


def noting(launches):
    """A SwiGLU that notes the rows of each pass."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate_up):
            launches.append(("forward", len(gate_up)))
            ctx.save_for_backward(gate_up)
            return OPS["swiglu"].reference(gate_up)

        @staticmethod
        def backward(ctx, gradient):
            launches.append(("backward", len(gradient)))
            return torch.ones_like(*ctx.saved_tensors)

    return lambda gate_up: Kernel.apply(gate_up)


@torch.enable_grad()
def test_each_pass_is_tuned_once_before_its_first_use():
    launches = []
    run = tuned_at("swiglu", then=lambda shape: [(100,)] * (shape.tokens > 5))(noting(launches))
    for tokens in (3, 7, 9):
        run(torch.ones(tokens, 4))
    assert [rows for _, rows in launches] == [TUNING_TOKENS, 3, 100, 7, 9]
    launches.clear()
    for _ in range(2):
        run(torch.ones(3, 4, requires_grad=True)).sum().backward()
    both = [(name, rows) for rows in (TUNING_TOKENS, 3, 3) for name in ("forward", "backward")]
    assert launches == both


@torch.enable_grad()
def test_tuning_is_hidden_from_checkpoints_and_meters():
    x, saved = torch.ones(3, 4, requires_grad=True), []
    checkpoint(tuned_at("swiglu")(noting([])), x, use_reentrant=False).sum().backward()
    with saved_tensors_hooks(lambda tensor: saved.append(len(tensor)), lambda _: x):
        tuned_at("swiglu")(noting([]))(x)
    assert saved == [3]


@torch.enable_grad()
def test_compiled_glue_tunes_its_backward_pass_and_leaves_the_callers_graph_alone(monkeypatch):
    launches = []
    monkeypatch.setattr(torch, "compile", lambda *args, **options: noting(launches))
    x = torch.ones(3, 4, requires_grad=True)
    Compiled(OPS["swiglu"])(x.exp()).sum().backward()
    assert launches == [(name, rows) for rows in (TUNING_TOKENS, 3) for name in ("forward", "backward")]
    assert torch.equal(x.grad, x.exp())


@pytest.mark.parametrize("heads", [1, 12, 16, 48])
def test_lengths_that_share_the_tiles_of_flas_norms_are_tuned_on_one_call_in_their_range(heads):
    def gated_key(tokens):
        return -(-tokens * heads // 65536)

    def plain_key(tokens):
        return (-(-tokens // 2048) - 1).bit_length()

    for key, probe in [(gated_key, glue._gated_norm_range), (plain_key, glue._norm_range)]:
        found = {}
        for tokens in (1, 100, 2048, 2049, 4096, 5461, 5462, 8192, 11_000, 32_768, 65_537):
            [(tuned,)] = probe(Shape.of(tokens, heads=heads, dim=128, hidden=128))
            assert key(tuned) == key(tokens)
            assert found.setdefault(key(tokens), tuned) == tuned


def test_flas_scans_are_tuned_on_the_kernels_that_other_lengths_take():
    def shape(*lengths):
        return Shape.of(sum(lengths), lengths, value_heads=32)

    assert scans._kda_range(shape(512)) == [(2048,)]
    assert scans._kda_range(shape(3000)) == scans._kda_range(shape(8192, 8192)) == [(2048,), (8192,)]
    assert scans._kda_range(shape(32_768)) == [(8192,)]
    assert scans._same_rows(shape(70, 70)) == scans._same_rows(shape(9000, 9000)) == [(4096, 4096)]
    assert scans._same_rows(shape(70, 3)) == scans._same_rows(shape(1, 2, 3)) == [(8191, 1)]
