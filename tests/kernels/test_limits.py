"""A kernel declines by name what it cannot do."""

from dataclasses import replace

import pytest

from layersim.backends import find_backend
from layersim.spec.calls import Shape
from tests.kernels.cases import attention, conv_gdn, experts, gdn_step, projection, router

GDN_STEP, ONE_TOKEN = gdn_step(1, 0, 1, 128, 4, 128)
DECLINED = {
    "triton": [
        (*experts("moe+moe_sum", 8, 96, 64, 4, 4, 2), "for moe, it needs hidden in multiples of 64"),
        (*experts("moe_fp8+moe_sum", 8, 128, 192, 4, 4, 2), "width in multiples of 128"),
        (*experts("moe+moe_sum", 8, 64, 64, 1024, 1024, 2), "held of at most 1023"),
        (*experts("moe+moe_sum", 2**30, 64, 64, 4, 4, 2), "32-bit offsets"),
        (*conv_gdn((8,), 1, 32, 3, 64, prefixes=(0,)), "heads of one size"),
        ("gated_norm_fp8", Shape.of(8, heads=2, dim=128, by_row=True, by_block=False), "--dtype fp8"),
        (*projection("linear+swiglu", 65, 64, 64), "at most 64 tokens"),
        (*router(1, 2880, 128, 4), "multiples of 512"),
        (*gdn_step(1, 0, 1, 96, 4, 128), "key_dim"),
        (GDN_STEP, replace(ONE_TOKEN, dims=(*ONE_TOKEN.dims, ("drafts", 1)), tokens=2, lengths=(2,)), "drafts"),
        (*attention((5,), 0, heads=8, kv_heads=1, head_dim=128, drafts=1), "drafts"),
        (*attention((5,), 0, heads=8, kv_heads=1, head_dim=128, kv_fp8=True), "kv_fp8"),
    ],
    "triton_decode": [
        (*experts("moe", 257, 256, 256, 8, 8, 2), "at most 256 tokens"),
        (*experts("moe", 1, 256, 2048, 8, 8, 2), "width of at most 1024"),
    ],
    "triton_train": [
        (*experts("moe+moe_sum", 8, 2048, 96, 8, 8, 2), "width in multiples of 64"),
        (*experts("moe+moe_add", 8, 2048, 128, 1024, 1024, 2), "held of at most 1023"),
        (*conv_gdn((8,), 2, 96, 4, 128), "key_dim"),
        (*conv_gdn((8,), 2, 128, 4, 128, 5), "for conv, it needs width"),
        (*conv_gdn((8,), 2, 128, 4, 128, prefixes=(0,)), "keeps no cache"),
    ],
}


@pytest.mark.parametrize(
    ("name", "op", "shape", "reason"), [(name, *case) for name, cases in DECLINED.items() for case in cases], ids=str
)
def test_a_shape_that_a_kernel_cannot_take_is_declined(name, op, shape, reason):
    assert reason in find_backend(op, name).why_not_shapes([shape])
