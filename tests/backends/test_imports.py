import json
import os
import subprocess
import sys

import pytest

EXPLODES = "raise SystemExit('imported')\n"
SCRIPT = """
import json
from layersim.backends import LIBRARIES
print(json.dumps({f"{b.op}={b.name}": b.why_not_installed() for library in LIBRARIES for b in library.backends}))
"""
PACKAGES = {
    "vllm-99.0.dist-info/METADATA": "Name: vllm\nVersion: 99.0",
    "vllm/__init__.py": "",
    "vllm/_custom_ops.py": "def moe_sum(): ...\ndef grouped_topk_v2(): ...",
    "vllm/vllm_flash_attn/__init__.py": "from .interface import *",
    "vllm/utils/deep_gemm.py": "def __getattr__(name): ...",
    "sglang-99.0.dist-info/METADATA": "Name: sglang\nVersion: 99.0",
    "sglang/__init__.py": "",
    "sglang/srt/runtime_context.py": "",
    "sglang/kernels/ops/activation/activation.py": "",
    "sglang/jit_kernel/moe_fused_gate.py": "",
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, text in PACKAGES.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(EXPLODES * name.endswith(".py") + text)
    environment = os.environ | {"PYTHONPATH": str(site)}
    return lambda *args: subprocess.run([sys.executable, *args], env=environment, text=True, capture_output=True)


@pytest.fixture(scope="module")
def reasons(python):
    return json.loads(python("-c", SCRIPT).stdout)


@pytest.mark.parametrize(
    "backend", ["moe_sum=vllm", "norm=vllm", "attention=vllm", "linear_fp8=deep_gemm", "swiglu=sglang", "route=sglang"]
)
def test_a_name_may_be_defined_a_module_passed_on_or_in_either_of_two_places(reasons, backend):
    assert reasons[backend] is None


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("route_sigmoid=vllm", "vllm._custom_ops.grouped_topk"),
        ("group_norm=vllm", "vllm.model_executor.layers.mamba.ops.layernorm_gated.rms_norm_gated"),
        # This one is imported by a helper.
        ("conv=vllm", "vllm.model_executor.layers.mamba.ops.causal_conv1d.causal_conv1d_fn"),
        ("attention_gate=sglang", "sglang.kernels.ops.layernorm.elementwise"),
    ],
)
def test_a_missing_name_is_given_with_the_installed_version(reasons, backend, name):
    library = backend.partition("=")[2]
    assert reasons[backend] == f"it imports {name}, which is missing with {library} 99.0 (see docs/install.md)"


def test_the_listing_gives_the_reason(python):
    assert "it imports vllm._custom_ops.grouped_topk, " in python("-m", "layersim", "backends", "--json").stdout


def test_choosing_the_backend_gives_the_reason(python):
    script = """
from layersim.backends.selection import select
from layersim.spec.calls import Call, Shape
from layersim.spec.cards import CARDS
from layersim.spec.request.presets import load_preset
select([Call("moe", "route", Shape.of(8, experts=8, top_k=2))], CARDS["h200"], load_preset("torch"), {"route": "vllm"})
"""
    assert "route backend vllm cannot be used: it imports vllm.model_executor." in python("-c", script).stderr
