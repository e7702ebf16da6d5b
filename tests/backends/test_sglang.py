import os
import subprocess
import sys

import pytest

from layersim.backends import find_backend
from layersim.spec.calls import Shape
from tests.backends.test_offsets import refusal

CONTEXT = """
class Context:
    args = None
    def set_server_args(self, args):
        Context.args = args
get_context = Context
def get_server_args():
    if Context.args is None:
        raise ValueError
    return Context.args
"""
KERNEL = """
import triton
from sglang.srt.runtime_context import get_server_args
assert not get_server_args().enable_deterministic_inference
triton.next_power_of_2 = None
"""


def test_a_kernel_is_imported_without_the_server_and_leaves_triton_as_it_was(tmp_path):
    pytest.importorskip("triton")
    files = {"__init__.py": "raise SystemExit(1)", "srt/runtime_context.py": CONTEXT, "kernel.py": KERNEL}
    for package in ("deep_gemm_wrapper", "moe", "moe/moe_runner", "moe/moe_runner/triton_utils"):
        files[f"srt/layers/{package}/__init__.py"] = "raise SystemExit(1)"
    for name, text in files.items():
        path = tmp_path / "sglang" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    script = "import triton; from layersim.backends import sglang; sglang._module('sglang.gone', 'sglang.kernel')"
    script += "; triton.next_power_of_2(3)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)


@pytest.mark.parametrize("model", ["qwen35-9b", "qwen3-32b", "llama31-8b"])
def test_its_rotary_serves_gated_normed_and_plain_heads(model):
    assert refusal("rotary", "sglang", model) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"gated": 1}, "output gate"), ({"zero_centered": 1}, "output gate"), ({"head_dim": 96}, "head_dim")],
)
def test_its_rotary_refuses_heads_that_it_has_no_kernel_for(changes, cause):
    dims = {"heads": 4, "kv_heads": 1, "head_dim": 128, "rotary_dim": 64, "gated": 0, "normed": 1, "zero_centered": 0}
    assert cause in find_backend("rotary", "sglang").why_not_shapes([Shape.of(8, **dims | changes)])


@pytest.mark.parametrize(
    ("op", "name", "row_elements"),
    [
        ("conv", "sglang", (2 * 16 + 64) * 128),
        ("gdn_inputs", "sglang", (2 * 16 + 64) * 128),
        ("gated_norm", "sglang", 64 * 128),
        ("rotary", "sglang", 2 * (32 + 2) * 256),
        ("moe_sum", "sgl_kernel", 8 * 3072),
        # Each chunk of 64 tokens has 64 states of 128 x 128.
        ("gdn", "sglang", 128 * 128),
    ],
)
def test_a_step_past_the_offsets_is_refused_and_chunks_avoid_it(op, name, row_elements):
    tokens = 2**31 // row_elements + 1
    assert "32-bit offsets" in refusal(op, name, "qwen35-122b", seqlens=tokens)
    assert refusal(op, name, "qwen35-122b", seqlens=tokens, chunk=tokens * 4 // 5) is None


def test_a_step_past_the_grid_is_refused():
    assert refusal("gdn", "sglang", "qwen35-122b", seqlens=[1] * 1023) is None
    assert "1,023 sequences at most" in refusal("gdn", "sglang", "qwen35-122b", seqlens=[1] * 1024)
    assert "524,280 tokens at most" in refusal("conv", "sglang", "qwen35-122b", tp=8, seqlens=524_281)
