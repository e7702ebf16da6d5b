"""A wrapper refuses what its kernel would misread, before any launch."""

import pytest
import torch

from layersim.backends import find_backend
from layersim.ops import OPS
from layersim.spec.calls import Shape
from tests.kernels import producers
from tests.ops.compare import sampler

pytest.importorskip("triton")

SHAPES = {
    "norm": Shape.of(4, hidden=16, residual=True, zero_centered=True),
    "swiglu": Shape.of(4, width=16),
    "gated_norm": Shape.of(4, heads=2, dim=16),
    "moe_sum": Shape.of(4, hidden=16, top_k=2, shared=True),
    "gdn_inputs": Shape.of(4, key_heads=1, key_dim=16, value_heads=2, value_dim=16),
    "conv": Shape.of(4, (1, 3), channels=16, width=4),
}


def transposed(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize(
    ("name", "position", "spoil", "message"),
    [
        ("padded_norm", 0, lambda x: x[0], "x must have 3 axes"),
        ("padded_norm", 2, lambda gamma: gamma[:1], r"gamma must have shape \[2, 16\], not \[1, 16\]"),
        ("padded_norm", 4, torch.Tensor.double, "scale must be one torch.float32 value"),
        ("padded_norm", 5, lambda out: out[:4], "with padded at least 3, not 4 rows"),
        ("padded_norm", 5, lambda out: out[:7], "out must have 2 x padded rows"),
        ("padded_swiglu", 1, lambda up: up.repeat(1, 2, 1)[:, :3], "up must have evenly spaced rows"),
        ("padded_swiglu", 3, torch.Tensor.bfloat16, "out must be torch.float8_e4m3fn"),
        ("norm", 0, torch.Tensor.float, "x must be torch.bfloat16, not torch.float32"),
        ("norm", 1, transposed, "residual must be contiguous along its last axis"),
        ("swiglu", 0, lambda x: x[:, 1:], "even number of columns, not 31"),
        ("swiglu", 0, lambda x: x[:0], "none of them empty"),
        ("gated_norm", 1, transposed, "z must be contiguous along its last axis"),
        ("moe_sum", 0, lambda routed: routed[:, :1], "routed must be contiguous, but"),
        ("gdn_inputs", 0, lambda qkv: qkv[:, 1:], "63 channels are not"),
        ("conv", 1, lambda weight: weight[:, :1], "width must be from 2 to 8, not 1"),
        ("conv", 2, lambda cache: cache[:2], r"cache must have shape \[3, 3, 16\]"),
    ],
)
def test_a_bad_layout_is_refused_by_name(name, position, spoil, message):
    from layersim.kernels.padded_norm_fp8 import padded_norm_fp8
    from layersim.kernels.padded_swiglu_fp8 import padded_swiglu_fp8

    if name == "padded_norm":
        run, args = padded_norm_fp8, producers.norm_arguments(2, 3, 16, 4)
    elif name == "padded_swiglu":
        run, args = padded_swiglu_fp8, producers.swiglu_arguments(2, 3, 16, 4)
    else:
        run, args = find_backend(name, "triton").run, OPS[name].sample(SHAPES[name], sampler(torch.bfloat16))
    with pytest.raises(ValueError, match=message):
        run(*args[:position], spoil(args[position]), *args[position + 1 :])
