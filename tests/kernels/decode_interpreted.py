"""The decode kernels' logic under Triton's interpreter. test_interpreter.py runs this file in a process of its own."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.measure.op.checking import check
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from tests.kernels.decode_cases import GDN, attention, backend_name, experts, gdn, projection, router
from tests.kernels.interpreted import round_to_nearest_even, without_idle_work  # noqa: F401
from tests.ops.compare import sampler

CASES = [
    *(projection("linear", *sizes) for sizes in [(1, 192, 12), (3, 64, 1), (9, 128, 512)]),
    *(projection("linear+swiglu", *sizes) for sizes in [(1, 192, 16), (35, 128, 160)]),
    *(projection("linear+shared_gate", *sizes) for sizes in [(2, 64, 16), (35, 64, 128)]),
    ("route", Shape.of(3, experts=60, top_k=10, renormalize=False)),
    *(router(tokens, 512, 32, 3) for tokens in (1, 17)),
    *(experts(*sizes) for sizes in [(1, 32, 8, 8, 2), (2, 32, 32, 20, 2), (5, 96, 16, 12, 2), (40, 32, 4, 3, 3)]),
    ("moe_add", Shape.of(2, hidden=300, top_k=3)),
    gdn(2, 1, key_heads=2, value_heads=4, key_dim=64, value_dim=32),
    gdn(1, 0, key_heads=1, value_heads=1, key_dim=32, value_dim=64, cache_bytes=2),
    attention((0, 150, 31), 1, heads=6, kv_heads=2, head_dim=64),
]


@pytest.mark.parametrize(("op", "shape"), CASES, ids=str)
def test_a_kernel_passes_the_check_that_a_gpu_would_make(op, shape):
    assert find_backend(op, backend_name(op)).why_not_shapes([shape]) is None
    verdict = check(op, backend_name(op), [shape], CPU)
    assert verdict.status == "passed", verdict.reason


def test_a_second_step_shifts_the_shared_conv_state_again():
    """A replayed graph finds the counters as the last call left them."""
    _, shape = gdn(1, 0, key_heads=1, value_heads=2, key_dim=32, value_dim=32)
    ours, theirs = (OPS[GDN].sample(shape, sampler(torch.bfloat16)) for _ in range(2))
    for _ in range(2):
        find_backend(GDN, "triton").run(*ours)
        OPS[GDN].reference(*theirs)
        assert torch.equal(ours[2], theirs[2])


def test_equal_logits_choose_different_experts_and_the_lowest_first():
    logits = torch.tensor([[-1.0, 2.0, -1.0, 2.0, -3.0]], dtype=torch.bfloat16)
    _, ids = find_backend("route", "triton_decode").run(logits, 3, True)
    assert ids.tolist() == [[1, 3, 0]]
