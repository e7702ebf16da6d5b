"""The training kernels under Triton's interpreter. test_interpreter.py runs this file in a process of its own."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.measure.op.checking import check
from layersim.measure.op.gradients import as_leaves, check_gradients, differentiable
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import CPU
from tests.kernels.cases import conv_gdn, experts
from tests.kernels.interpreted import poisoned, round_to_nearest_even, without_idle_work  # noqa: F401
from tests.ops.compare import sampler

CASES = [
    experts("moe+moe_sum", 2, 64, 64, 5, 5, 2),
    experts("moe+moe_sum", 9, 192, 128, 8, 3, 3, shared=False),
    experts("moe+moe_add", 140, 64, 256, 2, 1, 2),
    experts("moe+moe_add", 2, 64, 512, 1, 1, 1),
    conv_gdn((2, 9), 1, 32, 3, 8),
    ("conv", Shape.of(4, (1, 3), (0, 0), channels=136, width=3, bias=True, no_cache=True)),
    ("route", Shape.of(9, experts=256, top_k=10, renormalize=True)),
    ("route", Shape.of(9, experts=60, top_k=4, renormalize=False)),
    ("norm", Shape.of(5, hidden=100, residual=True, zero_centered=True)),
    ("norm", Shape.of(5, hidden=64, residual=False, zero_centered=False)),
    ("gated_norm", Shape.of(19, heads=3, dim=40)),
    ("swiglu", Shape.of(19, width=50)),
]


def backend_name(op):
    return "triton" if op in ("norm", "gated_norm", "swiglu") else "triton_train"


@pytest.fixture(autouse=True)
def few_programs_and_no_lucky_zeros(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    for module in ("norm", "gated_norm"):
        monkeypatch.setattr(f"layersim.kernels.backward.{module}.PROGRAMS", 2)
    monkeypatch.setattr("layersim.kernels.backward.conv.BACKWARD_ROWS", 5)


@pytest.mark.parametrize(("op", "shape"), CASES, ids=str)
def test_both_passes_match_the_reference(op, shape):
    backend = find_backend(op, backend_name(op))
    assert backend.why_not_shapes([shape]) is None
    with torch.no_grad():
        verdict = check(op, backend.name, [shape], CPU, backend.runner(training=True))
    assert verdict.status == "passed", verdict.reason
    assert check_gradients(op, backend.name, shape, CPU, backend.runner(training=True)) < 0.01


def test_frozen_operands_leave_the_other_gradients_as_they_are():
    op, shape = experts("moe+moe_sum", 2, 64, 64, 2, 2, 1)
    args = OPS[op].sample(shape, sampler(torch.bfloat16))

    def gradients(positions):
        leaves = as_leaves(args, positions)
        find_backend(op, "triton_train").run(*leaves).sum().backward()
        return {at: leaves[at].grad for at in positions}

    every = gradients(differentiable(OPS[op], args))
    for trained in ((0, 7), (1, 2)):
        torch.testing.assert_close(gradients(trained), {at: every[at] for at in trained}, rtol=0, atol=0)


def test_the_router_orders_logits_of_both_signs_and_breaks_ties_by_id():
    logits = torch.tensor([[-3, 0.5, -0.25, 7, 0.5, -torch.inf], [-9, -2, -2, -1, -2, -8]], dtype=torch.bfloat16)
    weights, ids = find_backend("route", "triton_train").run(logits, 4, False)
    assert ids.tolist() == [[3, 1, 4, 2], [3, 1, 2, 4]]
    torch.testing.assert_close(weights, OPS["route"].reference(logits, 4, False)[0])


@pytest.mark.parametrize("masters", [False, True])
def test_adamw_follows_pytorchs_over_several_steps(masters, monkeypatch):
    monkeypatch.setattr("layersim.kernels.backward.adamw.TENSORS", 3)

    def after_three_steps(run):
        make = sampler(torch.bfloat16)
        weights = (make.normal(30, 50), make.normal(1), make.normal(8, dtype=torch.float32), make.normal(7))
        wide = tuple(weight.float().clone() for weight in weights) if masters else ()
        means, squares = (tuple(map(torch.zeros_like, wide or weights)) for _ in range(2))
        state = means, squares, wide, torch.zeros(())
        for _ in range(3):
            run(weights, tuple(make.normal(*weight.shape, dtype=weight.dtype) for weight in weights), *state, 0.5)
        return weights, state

    ours, expected = map(after_three_steps, (find_backend("optimizer", "triton").run, OPS["optimizer"].reference))
    torch.testing.assert_close(ours, expected, rtol=2**-7, atol=2**-7)
    torch.testing.assert_close(ours[0][2], expected[0][2], rtol=1e-4, atol=1e-4)
