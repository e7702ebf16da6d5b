"""The limits of the libraries' kernels whose sources compute an offset in 32 bits."""

import pytest

from layersim.backends import find_backend
from layersim.spec.calls import Shape
from tests.backends.test_selection import calls


def refusal(op, name, model, **options):
    shapes = [call.shape for call in calls(model, **options) if call.op == op]
    assert shapes
    return find_backend(op, name).why_not_shapes(shapes)


@pytest.mark.parametrize(
    ("op", "name", "model", "row_elements"),
    [
        ("gated_norm", "vllm", "qwen35-122b", 64 * 128),
        ("rotary", "vllm", "qwen35-122b", 2 * (32 + 2) * 256),
        ("norm", "sgl_kernel", "qwen35-122b", 3072),
        ("conv", "sgl_kernel", "qwen35-122b", (2 * 16 + 64) * 128),
        ("rotary", "sgl_kernel", "qwen35-122b", 32 * 256),
        *(
            (op, "mamba_ssm", model, projection)
            for op in ("ssd", "group_norm")
            for model, projection in [("mamba2-2.7b", 10_576), ("nemotron-h-56b", 37_120)]
        ),
    ],
)
def test_the_first_token_past_the_offsets_is_refused_and_chunks_avoid_it(op, name, model, row_elements):
    tokens = -(-(2**31) // row_elements)
    assert "32-bit offsets" in refusal(op, name, model, seqlens=tokens)
    assert refusal(op, name, model, seqlens=tokens, chunk=tokens * 4 // 5) is None


def test_vllms_scan_is_limited_by_where_its_last_sequence_starts():
    # A chunk of 64 tokens has 64 x 128 x 128 values of state, so 16 x 8,192 tokens have 2**31.
    assert refusal("gdn", "vllm", "qwen35-122b", seqlens="16x8192") is None
    assert "32-bit offsets" in refusal("gdn", "vllm", "qwen35-122b", seqlens="17x8192")
    assert refusal("gdn", "vllm", "qwen35-122b", seqlens="17x8192", chunk="64k") is None
    assert refusal("gdn", "vllm", "qwen35-122b", seqlens=17 * 8192) is None


def test_our_experts_number_their_choices_in_32_bits():
    (shape,) = {call.shape for call in calls() if call.op == "moe"}
    many = [Shape.of(tokens, **dict(shape.dims) | {"top_k": 256}) for tokens in (2**23 - 1, 2**23)]
    assert [bool(find_backend("moe", "triton").why_not_shapes([each])) for each in many] == [False, True]
