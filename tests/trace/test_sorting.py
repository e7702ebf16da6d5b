import json
import re

import pytest
import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import layersim
from layersim.backends import backends_for
from layersim.ops import OPS
from layersim.trace.rules import COLLECTIVES, RULES


def launch(number, name, at, tid=1, api="cudaLaunchKernel"):
    args = {"correlation": number}
    return [
        {"cat": "cuda_runtime", "name": api, "tid": tid, "ts": at, "dur": 0.001, "args": args},
        {"cat": "kernel", "name": name, "tid": 7, "ts": number * 10, "dur": 5, "args": args},
    ]


def sites(tmp_path, events):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"traceEvents": events}))
    found = {}
    for row in layersim.analyze(path).ops:
        for kernel in row.kernels:
            found.setdefault(kernel.name, set()).add((row.op, row.phase))
    return found


def test_rules_name_ops_as_results_do():
    assert {rule.op for rule in RULES} <= {*(op.family for op in OPS.values()), *COLLECTIVES, "unknown"}


@pytest.mark.parametrize(
    ("kernel", "callers", "op"),
    [
        ("nvjet_sm90_tst_320x128", [], "linear"),
        ("nvjet_sm90_tst_320x128", ["aten::matmul", "aten::bmm"], "unknown"),
        ("nvjet_sm90_tst_320x128", ["LigerFusedLinearCrossEntropyFunction", "aten::mm"], "loss"),
        ("sm90_xmma_fprop_implicit_gemm_bf16", [], "unknown"),
        ("triton_poi_fused_0", [], "unknown"),
        ("triton_poi_fused_mul_sigmoid_0", [], "unknown"),
        ("triton_poi_fused_causal_conv1d_view_3", [], "unknown"),
        ("triton_red_fused_abs_cutlass_scaled_mm_div_fused_add_rms_norm_max_1", [], "norm"),
        ("triton_red_fused_add_cat_mean_mul_neg_rsqrt_1", [], "unknown"),
        ("layer_norm_fwd_kernel", [], "unknown"),
        ("chunk_fwd_kernel_o", [], "unknown"),
        ("vllm::act_and_mul_kernel", [], "swiglu"),
        ("MulFunctor", ["nn.Module: Qwen3_5RMSNorm_3", "aten::mul"], "norm"),
        ("MulFunctor", ["nn.Module: Qwen3_5RMSNormGated_0", "aten::mul"], "gated_norm"),
        ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", [], "all_reduce"),
        ("ncclDevKernel_SendRecv", ["nccl:all_to_all"], "all_to_all"),
        ("vllm::cross_device_reduce_2stage", [], "all_reduce"),
        ("layersim_activation", [], "unknown"),
        ("layersim_place_rows", [], "moe"),
        ("layersim_experts_down", [], "moe"),
        ("vllm::segmented_max_reduction_strided", [], "quantize"),
        ("vllm::dynamic_per_token_scaled_fp8_quant_kernel_strided", [], "quantize"),
        ("vllm::rms_norm_static_fp8_quant_kernel", [], "norm"),
        ("per_token_group_quant_8bit_kernel", ["vllm::outplace_fused_experts"], "moe"),
        ("_bmm_chunk_fwd_kernel", [], "ssd"),
        ("_state_passing_bwd_kernel", ["MambaChunkScanCombinedFn"], "ssd"),
        ("kernel_kernel", ["ChunkCombaFunction"], "comba"),
        ("chunk_gated_delta_rule_fwd_kernel_h_blockdim64", ["ChunkKDAFunction"], "kda"),
        ("triton_per_fused_add_mul_rsqrt_sum_0", ["ChunkGatedDeltaRuleFunction"], "gdn"),
    ],
)
def test_a_kernel_needs_evidence(tmp_path, kernel, callers, op):
    scopes = [{"cat": "cpu_op", "name": name, "tid": 1, "ts": i, "dur": 99 - 2 * i} for i, name in enumerate(callers)]
    assert sites(tmp_path, scopes + launch(1, kernel, 50)) == {kernel: {(op, "forward")}}


def test_no_backends_own_kernel_goes_to_another_op(tmp_path):
    wrong, unknown = {}, set()
    for name, op in OPS.items():
        for kernel in {kernel for backend in backends_for(name).values() for kernel in backend.kernels}:
            # The scans that tell whose `l2norm` it is run in every model that has one.
            events = launch(1, kernel, 0) + (launch(2, "chunk_gdr_fwd", 1) if name == "gdn_inputs" else [])
            [(found, _)] = sites(tmp_path, events)[kernel]
            if found == "unknown":
                unknown.add(kernel)
            elif found != op.family:
                wrong[kernel] = found
    assert wrong == {}
    assert {kernel for kernel in unknown if kernel.startswith("layersim")} == {"layersim_activation"}
    assert not [kernel for kernel in unknown if re.search("quant|gemm|scan|kda|comba|dplr", kernel)]


@pytest.mark.parametrize(
    ("beside", "op"),
    [
        (["chunk_gated_delta_rule_fwd_kernel_inter_solve"], "gdn"),
        (["chunk_kda_fwd_kernel_inter_solve_fused"], "kda"),
        (["chunk_scaled_dot_comba_pkt_fwd_kernel"], "comba"),
        (["chunk_kda_fwd_kernel_inter_solve_fused", "chunk_gated_delta_rule_fwd_kernel_inter_solve"], "unknown"),
    ],
)
def test_kernels_that_delta_rules_share_go_to_the_only_one_there(tmp_path, beside, op):
    shared = ["chunk_gated_delta_rule_fwd_kernel_h_blockdim64", "chunk_local_cumsum_scalar_kernel"]
    found = sites(tmp_path, [event for n, name in enumerate(shared + beside, start=1) for event in launch(n, name, n)])
    assert [found[name] for name in shared] == [{(op, "forward")}] * 2


def test_the_scope_around_a_graph_replay_does_not_own_its_kernels(tmp_path):
    scope = {"cat": "cpu_op", "name": "Optimizer.step#SGD.step", "tid": 1, "ts": 0, "dur": 9}
    assert sites(tmp_path, [scope, *launch(1, "k", 5, api="cudaGraphLaunch")]) == {"k": {("unknown", "forward")}}


@pytest.mark.parametrize("style", ["plain", "closure", "checkpoint"])
def test_backward_goes_to_the_op_that_caused_it(tmp_path, style):
    """A real autograd record from the CPU, with a kernel made up for each operator of interest."""
    table, weight = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    tokens = torch.arange(8)
    optimizer = torch.optim.SGD([table, weight], lr=0.1, foreach=True)

    def layer(x):
        return functional.linear(x.tanh() + x, weight)

    def step():
        x = functional.embedding(tokens, table)
        x = checkpoint(layer, x, use_reentrant=False) if style == "checkpoint" else layer(x)
        functional.cross_entropy(x.sin(), tokens).backward()

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        optimizer.step(step) if style == "closure" else (step(), optimizer.step())
    profiler.export_chrome_trace(str(tmp_path / "cpu.json"))
    events = json.loads((tmp_path / "cpu.json").read_text())["traceEvents"]
    for number, event in enumerate([event for event in events if event.get("cat") == "cpu_op"], start=1):
        events += launch(number, f"k{number}" if "nll" in event["name"] else event["name"], event["ts"], event["tid"])
    found = sites(tmp_path, events)

    assert found["aten::mm"] == {("linear", "forward"), ("linear", "backward")}
    assert found["aten::_log_softmax_backward_data"] == {("loss", "backward")}
    assert found["aten::embedding_dense_backward"] == {("embedding", "backward")}
    assert {op for op, _ in found["aten::tanh"] | found["aten::tanh_backward"]} == {"unknown"}
    assert ("autograd", "backward") in found["aten::add"] | found.get("aten::add_", set())
    assert found["aten::_foreach_add_"] == {("unknown", "forward") if style == "closure" else ("optimizer",) * 2}
