"""The decode kernels' logic under Triton's interpreter. test_interpreter.py runs this file in a process of its own."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.measure.op.checking import check
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from tests.kernels.cases import GDN_STEP, attention, decode_backend, experts, gdn_step, projection, router
from tests.kernels.interpreted import poisoned, round_to_nearest_even, without_idle_work  # noqa: F401
from tests.ops.compare import sampler

CASES = [
    *(projection("linear", *sizes) for sizes in [(1, 192, 12), (1, 1088, 2), (3, 64, 1), (9, 128, 512)]),
    *(projection("linear+swiglu", *sizes) for sizes in [(1, 192, 16), (35, 128, 160)]),
    *(projection("linear+shared_gate", *sizes) for sizes in [(2, 64, 16), (35, 64, 128)]),
    ("route", Shape.of(3, experts=60, top_k=10, renormalize=False)),
    *(router(tokens, 512, 32, 3) for tokens in (1, 17)),
    experts("moe", 1, 256, 32, 8, 8, 2),
    experts("moe", 2, 256, 32, 32, 20, 2),
    experts("moe", 5, 256, 96, 16, 12, 2),
    experts("moe", 40, 256, 32, 4, 3, 3),
    experts("moe", 3, 256, 32, 4, 4, 1),
    ("moe_add", Shape.of(2, hidden=300, top_k=3)),
    gdn_step(2, 1, 2, 64, 4, 32),
    gdn_step(1, 0, 1, 32, 1, 64, cache_bytes=2),
    attention((0, 150, 31), 1, heads=6, kv_heads=2, head_dim=64),
]


@pytest.mark.parametrize(("op", "shape"), CASES, ids=str)
def test_a_kernel_passes_the_check_that_a_gpu_would_make(op, shape, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert find_backend(op, decode_backend(op)).why_not_shapes([shape]) is None
    verdict = check(op, decode_backend(op), [shape], CPU)
    assert verdict.status == "passed", verdict.reason


def test_a_second_step_shifts_the_shared_conv_state_again():
    """A replayed graph finds the counters as the last call left them."""
    _, shape = gdn_step(1, 0, 1, 32, 2, 32)
    ours, theirs = (OPS[GDN_STEP].sample(shape, sampler(torch.bfloat16)) for _ in range(2))
    for _ in range(2):
        find_backend(GDN_STEP, "triton").run(*ours)
        OPS[GDN_STEP].reference(*theirs)
        assert torch.equal(ours[2], theirs[2])


def test_equal_logits_choose_different_experts_and_the_lowest_first():
    logits = torch.tensor([[-1.0, 2.0, -1.0, 2.0, -3.0]], dtype=torch.bfloat16)
    _, ids = find_backend("route", "triton_decode").run(logits, 3, True)
    assert ids.tolist() == [[1, 3, 0]]
