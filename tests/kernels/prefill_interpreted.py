"""The prefill kernels' logic under Triton's interpreter. test_interpreter.py runs this file."""

import ctypes

import pytest
import torch
from triton.runtime import interpreter

from layersim.backends import find_backend
from layersim.measure.op.checking import check
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from tests.kernels.cases import BLOCKS, conv_gdn, experts
from tests.kernels.interpreted import poisoned, round_to_nearest_even, without_idle_work  # noqa: F401
from tests.ops.compare import sampler


def rotary(heads, dim, turned, **switches):
    return "rotary", Shape.of(11, heads=heads, kv_heads=2, head_dim=dim, rotary_dim=turned, **switches)


CASES = [
    experts("moe+moe_sum", 3, 64, 64, 8, 8, 2, shared=False),
    experts("moe+moe_sum", 140, 128, 256, 2, 2, 2),
    experts("moe+moe_sum", 100, 1088, 64, 5, 3, 3),
    experts("moe_fp8+moe_sum", 150, 384, 256, 2, 2, 2),
    experts("moe_fp8+moe_sum", 170, 256, 384, 2, 1, 2),
    experts("moe_fp8", 9, 256, 128, 4, 3, 2),
    conv_gdn((1, 2, 9, 26), 1, 32, 3, 32, prefixes=(5, 0, 9, 0)),
    rotary(3, 256, 64, gated=True, normed=True, zero_centered=True),
    rotary(1, 96, 96, gated=False, normed=True, zero_centered=False),
    rotary(2, 64, 16, gated=False, normed=False, zero_centered=False),
    ("kv_cache", Shape.of(22, (3, 19), (5, 0), kv_heads=2, head_dim=96)),
    ("gated_norm_fp8", Shape.of(19, heads=3, dim=128, **BLOCKS)),
    ("attention_gate_fp8", Shape.of(19, heads=2, head_dim=256, **BLOCKS)),
    *(
        (op, Shape.of(6, (1, 2, 3), (4, 0, 9), heads=3, value_dim=24, key_dim=16, **cache))
        for op in ("state_load", "state_store")
        for cache in ({}, {"cache_bytes": 2})
    ),
]


@pytest.fixture(autouse=True)
def as_the_interpreter_can(monkeypatch):
    """It runs no Gluon, so every width takes the wide kernel. It has no bf16 atomics either."""

    def atomic(self, operation, pointers, values, mask, *rest):
        if values.data.dtype.itemsize > 2:
            return own(self, operation, pointers, values, mask, *rest)
        places = torch.from_numpy(pointers.data[mask.data].astype("int64"))
        first = int(places.min())
        memory = (ctypes.c_char * (int(places.max()) - first + 2)).from_address(first)
        added = torch.from_numpy(values.data[mask.data].view("int16")).view(torch.bfloat16)
        torch.frombuffer(memory, dtype=torch.bfloat16).index_put_(((places - first) // 2,), added, accumulate=True)
        return values

    own = interpreter.InterpreterBuilder.create_atomic_rmw
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_atomic_rmw", atomic)
    monkeypatch.setattr("layersim.kernels.prefill.experts.NARROW", ())
    monkeypatch.setattr("layersim.kernels.prefill.many_rows.WIDTHS", ())


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_a_prefill_kernel_passes_verify(name, shape, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    assert find_backend(name, "triton").why_not_shapes([shape]) is None
    verdict = check(name, "triton", [shape], CPU)
    assert verdict.status == "passed", verdict.reason


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
def test_fp8_experts_take_blocks_of_zeros_and_scales_far_apart():
    name, shape = experts("moe_fp8", 140, 512, 128, 1, 1, 1)
    args = OPS[name].sample(shape, sampler(torch.bfloat16))
    x_scales, gate_up_scales = args[1], args[3]
    x_scales[::2, 1] = 1e-10 / 448
    x_scales[1::3, 0] *= 1e4
    gate_up_scales[0, 0, 2] = gate_up_scales[0, 1, 3] = 0
    got, wanted = find_backend(name, "triton").run(*args).float(), OPS[name].reference(*args).float()
    assert ((got - wanted).norm(dim=2) < 0.01 * wanted.norm(dim=2)).all()


def test_a_transposed_state_is_stored():
    """fla's Comba and DPLR return such a view."""
    shape = Shape.of(3, (1, 2), (0, 0), heads=2, value_dim=8, key_dim=8)
    out, state, cache, batch = OPS["state_store"].sample(shape, sampler(torch.bfloat16))
    find_backend("state_store", "triton").run(out, state.mT, cache, batch)
    assert torch.equal(cache[batch.slots], state.mT)
