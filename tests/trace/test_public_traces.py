"""Other people's traces, which are kept in a folder beside the repository."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from pytest import approx

import layersim

SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "traces").is_dir(), reason="the shared folder is absent")

RESNET = "traces/kineto-resnet50-2021.pt.trace.json.gz"
B200 = "traces/tracelens-b200-eager.json.gz"
SGLANG_DECODE = "traces/tracelens-sglang-decode.json.gz"
SGLANG_PREFILL = "traces/tracelens-sglang-prefilldecode.json.gz"
VLLM_GRAPH = "traces/tracelens-vllm-decode-graph.json.gz"
VLLM_PIECEWISE = "traces/tracelens-vllm-piecewise.json.gz"
VLLM_DECODE = "reference/vllm-decode.pt.trace.json.gz"

KERNELS_OF = {
    "linear": r"^Cijk_|^nvjet|splitKreduce",
    "moe": r"^_matmul_ogs|^bmm_|fused_moe_kernel|moe_align|count_and_sort|vllm::act_and_mul",
    "moe_sum": r"finalize|moe_sum",
    "route": r"routing|topk|bitmatrix",
    "swiglu": r"sgl_hip\w*act_and_mul|^triton_poi_fused_mul_silu",
    "attention": r"attention|fmha|flash::|^reduce_segments",
    "norm": r"rms_?norm",
    "gated_norm": r"rsqrt_silu",
    "rotary": r"rotary_embedding|_rope_",
    "kv_cache": r"reshape_and_cache|store_kvcache",
    "quantize": r"fp8_quant|quantize_with",
    "embedding": r"vectorized_gather",
    "conv": r"causal_conv1d",
    "gdn": r"gated_delta_rule",
    "all_reduce": r"all_reduce|^Memcpy DtoD",
    "all_gather": r"AllGather",
}
"""All that each op may hold in the engines' traces."""


@cache
def analyzed(name):
    return layersim.analyze(SHARED / name)


def op_ms(name):
    totals = Counter()
    for row in analyzed(name).ops:
        totals[row.op] += row.ms
    return totals


def test_busy_times_are_those_computed_without_layersim():
    listed = re.findall(r"^\| (\S+\.gz) \|.*\| ([\d.]+) \|$", (SHARED / "traces/SOURCES.md").read_text(), re.MULTILINE)
    assert len(listed) >= 8
    for name, busy_ms in listed:
        assert analyzed(f"traces/{name}").total_ms == approx(float(busy_ms), abs=0.001), name
    assert analyzed(VLLM_DECODE).total_ms == approx(14.09, abs=0.005)


@pytest.mark.parametrize("name", [B200, SGLANG_DECODE, SGLANG_PREFILL, VLLM_GRAPH, VLLM_PIECEWISE, VLLM_DECODE])
def test_little_of_an_engines_trace_is_unknown_and_no_kernel_is_in_a_wrong_op(name):
    analysis = analyzed(name)
    assert analysis.unknown_ms < 0.15 * analysis.total_ms
    assert analysis.steps == (None if name == VLLM_DECODE else 1)
    for row in (row for row in analysis.ops if row.op != "unknown"):
        assert [k.name for k in row.kernels if not re.search(KERNELS_OF[row.op], k.name, re.IGNORECASE)] == []


@pytest.mark.parametrize(("name", "moe_ms"), [(VLLM_PIECEWISE, 122.53), (VLLM_GRAPH, 7.035), (B200, 5.215)])
def test_an_experts_gemm_with_a_fused_activation_is_moe(name, moe_ms):
    assert op_ms(name)["moe"] == approx(moe_ms, rel=0.01)
    assert "swiglu" not in op_ms(name)


def test_rocms_gemms_are_linear():
    assert op_ms(SGLANG_DECODE)["linear"] == approx(5.783, abs=0.002)


def test_a_trace_from_2021_has_its_steps_and_its_backward_pass():
    analysis = analyzed(RESNET)
    phases = {row.phase for row in analysis.ops for kernel in row.kernels if re.search("dgrad|bn_bw", kernel.name)}
    assert (analysis.steps, phases) == (6, {"backward"})


def test_the_fault_inputs():
    assert (op_ms("faults/collectives.json")["linear"], analyzed("faults/collectives.json").comm_ms) == approx(
        (0.5, 0.5)
    )
    assert op_ms("faults/unescaped-names.json") == approx({"linear": 0.1})
