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
        ("ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)", [], "collective"),
        ("ncclDevKernel_Generic", ["c10d::_reduce_scatter_base_"], "reduce_scatter"),
        ("void rccl_main_kernel<1, false>(ncclDevComm*)", ["vllm::all_reduce"], "all_reduce"),
        ("Memcpy DtoD (Device -> Device)", ["vllm::all_reduce", "aten::copy_"], "all_reduce"),
        ("void deep_ep::internode_ll::combine<3, 10, 7168, 9>(void*)", [], "all_to_all"),
        ("small_reduce_kernel", [], "unknown"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x32x64", [], "linear"),
        ("Cijk_Ailk_Bljk_SB_MT64x16x32", ["aten::miopen_convolution"], "unknown"),
        ("void wvSplitK_hf_sml_<__hip_bfloat16, 64, 4, 16, 8, 1, 4>(int)", [], "linear"),
        ("void marlin::Marlin<__half, 256, 1, 8>(int4 const*)", [], "linear"),
        ("void marlin_moe_wna16::Marlin<__half, 256, 1, 8>(int4 const*)", [], "moe"),
        ("dual_gemm_swiglu_kernel", [], "linear"),
        ("gemma_scale_kernel", [], "unknown"),
        ("_gemma_rmsnorm_kernel", [], "norm"),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_128x128x128x1_swiglu", [], "moe"),
        ("bmm_MxE4m3_MxE2m1MxE4m3_Fp32_t128x16x256u2_s3_clmp_swiGlu_dynBatch_sm100f", [], "moe"),
        ("void deep_gemm::fp8_gemm_kernel<4096u, (deep_gemm::GemmType)2>(float*)", [], "moe"),
        ("void deep_gemm::fp8_gemm_kernel<4096u, (deep_gemm::GemmType)0>(float*)", [], "linear"),
        ("void deep_gemm::sm90_fp8_paged_mqa_logits<1u>(int)", [], "unknown"),
        ("_ZN5aiter45fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_32x256E", [], "moe"),
        ("void ck_tile::kentry<2, ck_tile::MoeSortingKernel<int>>()", [], "moe"),
        ("_finalize_matmul_scatter_bf16", [], "moe_sum"),
        ("_topk_forward", [], "route"),
        ("void vllm::act_and_mul_kernel<c10::BFloat16, &vllm::gelu_tanh_kernel<c10::BFloat16>>()", [], "gelu"),
        ("_fwd_grouped_kernel_stage1", [], "attention"),
        ("_fwd_kernel", ["nn.Module: RadixAttention_3"], "attention"),
        ("_fwd_kernel", [], "unknown"),
        ("_selective_scan_update_kernel", [], "ssd"),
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
    for_several_ops = {"layersim_activation", "layersim_gated_fp8", "layersim_move_states"}
    assert {kernel for kernel in unknown if kernel.startswith("layersim")} == for_several_ops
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


@pytest.mark.parametrize(
    ("kernels", "op"),
    [
        (["fused_recurrent_gated_delta_rule_fwd_kernel"], "gdn"),
        (["kda_gate_fwd_kernel", "fused_recurrent_gated_delta_rule_fwd_kernel"], "kda"),
        (["_matmul_ogs_NNT_bf16xbf16xmxfp4_16x256x128x1", "_reduce_grouped"], "moe_sum"),
        (["_matmul_ogs_NNT_bf16xbf16xmxfp4_16x256x128x4_swiglu", "_reduce_grouped"], "moe"),
        (["create_flashinfer_kv_indices_triton", "_fwd_kernel"], "attention"),
    ],
)
def test_a_kernel_with_two_uses_goes_by_its_neighbours(tmp_path, kernels, op):
    found = sites(tmp_path, [event for n, name in enumerate(kernels, start=1) for event in launch(n, name, n)])
    assert found[kernels[-1]] == {(op, "forward")}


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
