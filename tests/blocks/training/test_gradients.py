"""What a step's gradients must be, whatever the mixer."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.blocks.training.optimizer import AdamW
from layersim.measure.training.checking import check_training
from layersim.measure.training.checkpointing import checkpointed
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from layersim.spec.models.mixers import with_mixer
from layersim.spec.request.parallelism import shard
from tests.blocks.small import HYBRID, random_sequences, randomised
from tests.blocks.training.steps import error, gradients, trainee
from tests.ops.compare import sampler

# DPLR norms each head's output, which for a first token is (q . k) v. Where q . k nearly cancels, the usual
# epsilon lets the norm magnify rounding a thousand times, by an amount that differs between CPUs.
WELL_CONDITIONED = HYBRID.model_copy(update={"norm": HYBRID.norm.model_copy(update={"eps": 0.01})})


@pytest.mark.parametrize("mixer", ["gdn", "kda", "comba", "dplr", "ssd", "separate gdn"])
def test_packed_and_checkpointed_gradients_are_those_of_each_sequence_alone(mixer):
    separate, rank = "separate" in mixer, shard(with_mixer(WELL_CONDITIONED, mixer.split()[-1]))
    model = randomised(trainee(rank, "transformers" if separate else "torch", separate_projections=separate))
    sequences = random_sequences(2, 35, 9)
    alone = [gradients(model, [sequence])[1] for sequence in sequences]
    shares = [(len(sequence) - 1) / 43 for sequence in sequences]
    _, packed = gradients(model, sequences, checkpointed)
    for name, gradient in packed.items():
        expected = sum(share * each[name] for share, each in zip(shares, alone, strict=True))
        assert (gradient - expected).norm() <= 2e-4 * expected.norm() + 1e-8, name
    assert all(not cache.numel() for part in model.parts() for caches in part.caches().values() for cache in caches)


def test_experts_that_get_no_token_end_with_zero_gradient():
    # Balanced routing gives two tokens the first six of the eight experts.
    _, found = gradients(randomised(trainee(shard(HYBRID), routing="balanced")), random_sequences(2))
    for name in ("blocks.1.gate_up_proj", "blocks.1.down_proj"):
        sizes = found[name].flatten(1).norm(dim=1)
        assert sizes[:6].count_nonzero() >= 3
        assert sizes[6:].tolist() == [0, 0]
    assert found["blocks.1.router"].norm() > 0


@torch.enable_grad()
def test_experts_gradients_ignore_what_the_grouped_gemm_leaves_unwritten(monkeypatch):
    class Poisoned(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, end):
            ctx.end = end
            return rows.clone().index_fill_(0, torch.arange(end, len(rows)), torch.nan)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clone().index_fill_(0, torch.arange(ctx.end, len(gradient)), torch.nan), None

    def grouped(rows, weights, ends):
        assert ends.diff(prepend=ends.new_zeros(1)).min() > 0
        return Poisoned.apply(real(Poisoned.apply(rows, int(ends[-1])), weights, ends), int(ends[-1]))

    def found(run):
        args = OPS["moe"].sample(Shape.of(3, hidden=16, width=8, experts=16, held=8, top_k=2), sampler(torch.float32))
        leaves = [arg.requires_grad_() for arg in args[:4]]
        return torch.autograd.grad(run(*args).square().sum(), leaves)

    real = torch._grouped_mm
    monkeypatch.setattr(torch, "_grouped_mm", grouped)
    assert (
        max(map(error, found(find_backend("moe", "torch").runner(training=True)), found(OPS["moe"].reference))) < 1e-4
    )


@pytest.mark.parametrize(("state", "dtype"), [("bf16", torch.float32), ("fp32", torch.bfloat16)])
def test_the_update_is_pytorchs_adamw(state, dtype):
    model = trainee(shard(HYBRID), dtype=dtype, optimizer_state=state)
    copies = [weight.detach().to(torch.float32, copy=True) for weight in model.parameters()]
    ours, theirs = AdamW(model, rate=0.01), torch.optim.AdamW(copies, lr=0.01)
    for _ in range(2):
        gradients(model, random_sequences(9))
        for copy, weight in zip(copies, model.parameters(), strict=True):
            copy.grad = weight.grad.float()
        ours.step()
        theirs.step()
    for copy, weight in zip(copies, model.parameters(), strict=True):
        assert error(weight.detach(), copy.to(weight.dtype)) < 1e-3


def test_a_backward_pass_that_the_library_refuses_is_skipped_with_its_reason():
    shape = Shape.of(8, key_heads=1, value_heads=1, key_dim=8, value_dim=8)
    verdict = check_training("gdn", "tests.blocks.training.kernels:gdn_that_refuses_a_backward_pass", [shape], CPU)
    assert (verdict.status, verdict.reason) == ("skipped", "this version has no backward pass")
