"""How the libraries name their kernels, as regular expressions that are searched for without regard to case.

A C++ name may be mangled, so `::` cannot be relied on between a namespace and a function.
"""


def any_of(*patterns: str) -> str:
    return "|".join(patterns)


def excluding(pattern: str, barred: str) -> str:
    """A name that holds `pattern` and does not hold `barred`."""
    return rf"^(?!.*({barred})).*({pattern})"


def inductor(*ops: str) -> str:
    """A generated kernel whose name lists each of `ops` among those fused into it."""
    return r"^triton_(poi|per|red)_fused" + "".join(rf"(?=.*_({op})(_|$))" for op in ops)


NCCL = r"^(void |_Z\d+)?(nccl|rccl|msccl)"
ALL_TO_ALL = any_of(
    r"all_?to_?all|all2all|moeA2A",
    r"deep_ep(::|\d)|dpsk::ep::",  # DeepEP, and its name in DeepSeek's own traces.
    r"Ep(Dispatch|Combine)(Intra|Inter)Node",  # MoRI.
)

GEMM = any_of(
    # Neither Gemma's kernels nor those that prepare DeepGEMM's inputs are GEMMs.
    r"(?<!_deep)(?<!_deep_)gemm(?!a(\d|_|\b|rms|fused))|gemv",
    r"^nvjet|splitKreduce|cutlass_\d+_\w*tensorop",
    r"Cijk_|wv_?SplitK",  # rocBLAS and hipBLASLt; vLLM's GEMMs for a few rows on ROCm.
    r"marlin(::|\d+)Marlin|MacheteKernel",
    r"_scaled_mm$|^_w8a8_\w*matmul|^triton_tem_fused\w*mm_",
)
NOT_A_PROJECTION = any_of(
    r"implicit_?(conv)?_?gemm|igemm_(fwd|bwd|wrw)|convolve|fprop|dgrad|wgrad",
    r"_bmm_",
    r"mqa_logits",  # The indexer of DeepSeek's sparse attention, which is part of DeepGEMM.
)
"""Kernels that may also fit `GEMM`."""

ROUTE = any_of(
    r"topkGating|moeTopK|moeSoftmax|topk_?(softmax|sigmoid)|grouped_topk|moe_fused_gate",
    r"moe(::|\d)dev(::|\d)routing",  # TensorRT-LLM's, in flashinfer.
    r"^_(topk_forward|sum_bitmatrix_rows|bitmatrix_metadata|combined_routing|routing_(compute|memset|clear))",
)
OGS_GEMM = r"^_(p_)?matmul_(ogs|[NT]{3}_)"
"""The experts' GEMM in Triton's own `triton_kernels`."""
EXPERT_GEMM = any_of(
    r"fused_moe_kernel|GroupProblemShape|group(ed)?_gemm|moe_?(mx)?gemm|marlin_moe",
    OGS_GEMM,
    r"GemmType\)[1235]",  # DeepGEMM's grouped layouts. 0 is a plain GEMM, and 4 a batched one.
    r"^bmm_\w+_dynB",  # TensorRT-LLM's, with a batch entry for each expert.
    r"(\b|\d)fmoe_|MoeFlatmm|ck_moe_stage",  # AITER.
)
EXPERT_STEPS = any_of(
    r"moe_align_block_size|count_and_sort_expert_tokens|moe_?sorting|ep_scatter|^_compute_writeback_idx",
    r"expandInputRows|buildExpertMaps|ExpertPrefixSum|computeStridesTmaWarpSpecialized|do(Gated)?ActivationKernel",
    r"moe(::|\d)dev(::|\d+)(activation|permute)|^_finalize_matmul",
    r"silu_mul_fp8_quant_deep_gemm|silu_and_mul_post_quant",
)
"""What runs around the experts' GEMMs: sorting the tokens, and the activation."""
EXPERT_SUM = r"moe_sum|finalizeMoeRouting|moe(::|\d)dev(::|\d)finalize|ep_gather|^_finalize_matmul_scatter"

ATTENTION = any_of(
    r"FlashAttn|FlashAttention|flash_(fwd|bwd)|prepare_varlen_num_blocks|compute_attn_ws",
    r"_sdpa_|fmha|cudnn::fusion::(compute_dot_do_o|convert_dq)|^triton_tem_fused\w*flex_attention",
    r"(Prefill|Decode)With\w*KVCache|paged_?attention|^kernel_mha|merge_attn_states|MergeStates?\w*Kernel",
    r"^kernel_unified_attention|^reduce_segments|^_fwd_(grouped_)?kernel_stage[12]|^_?attn_(fwd|bwd)",  # Triton.
    r"aiter(::|\d+)(mla|pa)_|mla_reduce|get_mla_metadata|sparse_attn_fwd",
)
ROTARY = r"rotary|(\b|_)m?rope(\b|_)|QKNormRope|kn_entry_\dc_sbhd"
KV_CACHE = r"reshape_and_cache|concat_and_cache|store_kv_?cache|set_\w*kv_buffer|AppendPagedKVCache"

NORM = r"rms_?norm|vectorized_layer_norm|Layernorm2dFwd|^_fused_rms_"
ACTIVATION = r"act_and_mul|(silu|gelu(_tanh)?)_(and_)?mul|swiglu|geglu"
QUANTIZE = any_of(
    r"(fp8|int8|scaled)_quant_kernel|per_(token|tensor)_(group_)?quant|per_tensor_absmax|segmented_max_reduction",
    r"quantize_with_block_size|cvt_fp16_to_fp4|dynamic_mxfp4_quant",
)

SSD = r"^_(chunk_(cumsum|state|scan)|state_passing|bmm_chunk)_\w*kernel|selective_(scan|state)_update"
DELTA_RULE = r"gated_?delta_?rule|flashinfergdn|chunk_gdr|sigmoid_gating_delta_rule|gdn_(decode|wide_vec|verify)"
_NAMED_FOR_GDN = any_of(
    r"^chunk_gated_delta_rule_(fwd_kernel_h|bwd_kernel_dhu)",
    r"^fused_(recurrent_gated_delta_rule_fwd|sigmoid_gating_delta_rule_update)",
)
"""Other delta rules launch these too, such as KDA in vLLM's decode step."""
SCANS = {
    "gdn": any_of(excluding(DELTA_RULE, _NAMED_FOR_GDN), r"^chunk_scaled_dot_kkt"),
    "kda": r"(\b|_)kda_",
    "comba": r"_comba_",
    "dplr": r"_dplr_",
}
"""The kernels that only one delta rule launches."""
SCAN_PARTS = any_of(
    _NAMED_FOR_GDN,
    r"^chunk_((gla_)?fwd_kernel_o|bwd_kernel_d|local_cumsum|rwkv6_fwd_cumsum)",
    r"^(recompute_w_u|prepare_wy_repr|solve_tril|merge_16x16_to|wu_fwd_kernel|l2norm_(fwd|bwd))",
)
"""The kernels that several delta rules share."""
