"""The decode kernels compile for Hopper, and decline what they cannot do. No GPU is needed."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.ops import OPS
from tests.kernels.decode_cases import attention, backend_name, experts, gdn, projection, router
from tests.kernels.test_compile import launches  # noqa: F401
from tests.ops.compare import sampler

HEADS = {"key_heads": 1, "value_heads": 4, "key_dim": 128, "value_dim": 128}
CASES = [
    (*projection("linear+swiglu", 16, 1024, 512), 1),
    (*router(1, 1024, 32, 8), 2),
    (*experts(1, 256, 2, 2, 2), 2),
    (*experts(20, 256, 2, 2, 2), 2),
    (*gdn(1, 0, **HEADS), 1),
]


@pytest.mark.parametrize(("op", "shape", "count"), CASES, ids=str)
def test_a_backend_launches_its_stated_kernel_and_fits_shared_memory(launches, op, shape, count):  # noqa: F811
    backend = find_backend(op, backend_name(op))
    backend.run(*OPS[op].sample(shape, sampler(torch.bfloat16)))
    assert len(launches) == count
    assert launches[0].name in backend.kernels
    assert max(kernel.metadata.shared for kernel in launches) <= 227 * 1024


@pytest.mark.parametrize(
    ("op", "shape", "reason"),
    [
        (*experts(257, 256, 8, 8, 2), "at most 256 tokens"),
        (*experts(1, 2048, 8, 8, 2), "width of at most 1024"),
        (*projection("linear+swiglu", 65, 64, 64), "at most 64 tokens"),
        (*router(1, 2880, 128, 4), "multiples of 512"),
        (*gdn(1, 0, **HEADS | {"key_dim": 96}), "key_dim"),
        (*attention((5,), 0, heads=8, kv_heads=1, head_dim=128, drafts=1), "drafts"),
        (*attention((5,), 0, heads=8, kv_heads=1, head_dim=128, kv_fp8=True), "kv_fp8"),
    ],
    ids=str,
)
def test_other_shapes_are_declined(op, shape, reason):
    assert reason in find_backend(op, backend_name(op)).why_not_shapes([shape])


def test_the_gdn_step_declines_drafts():
    op, shape = gdn(1, 0, **HEADS)
    with_drafts = type(shape)((*shape.dims, ("drafts", 1)), 2, (2,))
    assert "drafts" in find_backend(op, "triton").why_not_shapes([with_drafts])
