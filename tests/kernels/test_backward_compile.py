"""The experts' backward GEMMs compile for Hopper, and the training kernels decline what they cannot do."""

import pytest
import torch

from layersim.backends import find_backend
from tests.kernels.backward_cases import conv_gdn, experts
from tests.kernels.test_compile import launches  # noqa: F401


def test_the_backward_gemms_use_the_tensor_cores_and_fit_shared_memory(launches):  # noqa: F811
    from layersim.kernels.backward.expert_choices import Choices
    from layersim.kernels.backward.expert_gather import activate_backward
    from layersim.kernels.backward.expert_scatter import scatter
    from layersim.kernels.backward.expert_weights import weight_gradient

    tokens, rows, down, gate_up = (
        torch.empty(size, dtype=torch.bfloat16) for size in ((4, 512), (8, 256), (1, 512, 128), (1, 256, 512))
    )
    order, tiles, bounds = (torch.empty(size, dtype=torch.int32) for size in (8, (1, 3), 2))
    activate_backward(tokens, down, torch.empty(4, 2), rows, Choices(order, tiles))
    weight_gradient(rows, tokens, order, bounds, transposed=False)
    scatter(rows, gate_up, Choices(order, tiles), transposed=False)
    for kernel, programs_on_an_sm in zip(launches, (2, 3, 1), strict=True):
        assert "wgmma" in kernel.asm["ptx"]
        assert kernel.metadata.shared * programs_on_an_sm <= 227 * 1024


@pytest.mark.parametrize(
    ("op", "shape", "reason"),
    [
        (*experts(8, 2048, 96, 8, 8, 2, shared=True), "width in multiples of 64"),
        (*experts(8, 2048, 128, 1024, 1024, 2), "held of at most 1023"),
        (*conv_gdn((8,), 2, 96, 4, 128), "key_dim"),
        (*conv_gdn((8,), 2, 128, 4, 128, width=5), "width"),
        (*conv_gdn((8,), 2, 128, 4, 128, no_cache=False), "keeps no cache"),
    ],
    ids=str,
)
def test_other_shapes_are_declined(op, shape, reason):
    assert reason in find_backend(op, "triton_train").why_not_shapes([shape])
