"""FP8 training, against the same arithmetic without rounding."""

import pytest
import torch
import torch.nn.functional as F

from layersim.backends import find_backend
from layersim.measure.training.single_call import SingleCall
from layersim.ops import OPS
from layersim.ops.fp8.training import backward_casts, forward_casts
from layersim.planning.modes import mode_of, plan_of
from layersim.spec.calls import Shape
from layersim.spec.request.options import make_request
from tests.blocks.training.steps import error
from tests.ops.compare import CPU, sampler

OP = OPS["linear_fp8_dynamic"]


def sample(scaling):
    shape = Shape.of(75, inputs=32, outputs=48, by_row=scaling == "row", by_block=False, bias=True)
    *tensors, _ = OP.sample(shape, sampler(torch.bfloat16))
    return [tensor.requires_grad_() for tensor in tensors]


# Rounding to e4m3 costs each operand 2.6%, and rounding to e5m2 twice that.
@pytest.mark.parametrize(("scaling", "gradient_error"), [("tensor", 0.059), ("row", 0.037)])
@torch.enable_grad()
def test_all_three_gemms_are_off_by_the_rounding_of_their_operands(scaling, gradient_error):
    leaves, incoming = sample(scaling), 1e-6 * sampler(torch.bfloat16).normal(48, 75).T
    outs = find_backend(OP.name, "torch").run(*leaves, scaling), F.linear(*leaves)
    ours, plain = (((out - leaves[2]).detach(), *torch.autograd.grad(out, leaves, incoming)) for out in outs)
    assert list(map(error, ours, plain)) == pytest.approx([0.037, gradient_error, gradient_error, 0], rel=0.2)


def test_row_scales_are_powers_of_two_along_each_gemms_inner_axis():
    x, weight, _ = (tensor.detach() for tensor in sample("row"))
    gradient = F.linear(x, weight)
    casts = *forward_casts(x, weight, "row"), *backward_casts(gradient, weight, None, "row")
    for (values, scales), source in zip(casts, (x, x.T, weight, gradient, gradient.T, weight.T), strict=True):
        assert (values.shape, values.is_contiguous(), scales.shape) == (source.shape, True, source.shape[:1])
        assert torch.frexp(scales).mantissa.eq(0.5).all()
        assert values.float().abs().amax(dim=1).min() >= 224


@torch.enable_grad()
def test_a_call_saves_its_input_in_fp8_and_no_copy_of_the_weight():
    forward, _ = SingleCall(OP, OP.reference, (*sample("tensor"), "tensor")).footprints(CPU)
    assert (forward.saved_bytes, forward.keeps) == (75 * 32 + 2 * 4, 0b10)


@pytest.mark.parametrize("separate", [False, True])
def test_only_the_large_projections_run_in_fp8(separate):
    def plan(dtype):
        request = make_request("qwen35-35b", mode="train", dtype=dtype)
        return plan_of(request, mode_of(request).with_separate_projections(separate))

    plain, fp8 = plan("bf16"), plan("fp8-row")
    assert fp8.total == plain.total
    assert {call.op for call in fp8.calls} == {call.op for call in plain.calls} | {OP.name}
    # The gates of GDN, the router and the shared expert's gate.
    assert {call.shape["outputs"] for call in fp8.calls if call.op == "linear"} == {32 if separate else 64, 256, 1}
