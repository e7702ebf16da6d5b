"""Which op a kernel belongs to, in a trace without our labels. The first rule that fits decides.

A rule needs evidence in a name or an idiom. A kernel that several ops could have launched fits none, and stays unknown.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from layersim.spec.analysis import UNKNOWN
from layersim.trace.idioms import IDIOMS

COLLECTIVES = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"})
OPTIMIZER_STEP = "Optimizer.step#"
IDIOM = "idiom of "
"""With an op's name, a caller of each operator in one of that op's idioms."""
GRADIENT_SUM = "gradient sum"
"""A caller of the add that autograd makes for a tensor that was read twice."""


@dataclass(frozen=True)
class Rule:
    """Regular expressions, searched for without regard to case. All that are given must be found."""

    op: str
    kernel: str = ""
    under: tuple[str, ...] = ()
    """Each in some caller. A backward kernel also has the callers of the forward op that caused it."""
    after: str = ""
    """In the kernel before it on its stream."""
    beside: str = ""
    """In any kernel of the trace."""
    without: str = ""
    """In no kernel of the trace."""

    def applies(self, kernels: Collection[str]) -> bool:
        """To a trace with these kernels."""
        barred = self.without and any(found(self.without, kernel) for kernel in kernels)
        return not barred and any(found(self.beside, kernel) for kernel in kernels)

    def fits(self, kernel: str, callers: Sequence[str], previous: str) -> bool:
        return (
            found(self.kernel, kernel)
            and found(self.after, previous)
            and all(any(found(pattern, caller) for caller in callers) for pattern in self.under)
        )


def found(pattern: str, name: str) -> bool:
    return re.search(pattern, name, re.IGNORECASE) is not None


def _inductor(*ops: str) -> str:
    """A generated kernel whose name lists each of `ops` among those fused into it."""
    return r"^triton_(poi|per|red)_fused" + "".join(rf"(?=.*_({op})(_|$))" for op in ops)


_GEMM = r"^nvjet|gemm|gemv|splitKreduce|cutlass_\d+_\w*tensorop|_scaled_mm$|^_w8a8_\w*matmul|^triton_tem_fused\w*mm_"
_EXPERT_GEMM = r"fused_moe_kernel|GroupProblemShape|grouped_gemm|moe_?gemm|GemmType\)[1-9]"
_ACTIVATION = r"act_and_mul|silu_and_mul|swiglu"
_DELTA_RULE = r"gated_?delta_?rule|flashinfergdn|chunk_gdr|sigmoid_gating_delta_rule"
_GDN_CORE = r"gdn_attention_core"
_RMS = r"rms_norm|layer_norm|mean_\w*rsqrt"
_SCANS = {
    "gdn": rf"^(?!chunk_gated_delta_rule_(fwd_kernel_h|bwd_kernel_dhu)).*({_DELTA_RULE})|^chunk_scaled_dot_kkt",
    "kda": r"(^|_)kda_",
    "comba": r"_comba_",
    "dplr": r"_dplr_",
}
"""The kernels that only one of fla's delta rules launches."""
_SCAN_PARTS = (
    r"^(chunk_(gated_delta_rule_(fwd_kernel_h|bwd_kernel_dhu)|(gla_)?fwd_kernel_o|bwd_kernel_d|local_cumsum"
    r"|rwkv6_fwd_cumsum)|recompute_w_u|prepare_wy_repr|solve_tril|merge_16x16_to|wu_fwd_kernel|l2norm_(fwd|bwd))"
)
"""Those that they share."""
_OTHER_SCANS = ("kda", "comba", "dplr")


def _scans_but(op: str) -> str:
    return "|".join(kernels for other, kernels in _SCANS.items() if other != op)


RULES = (
    # NCCL's kernel names can show another collective than the one that ran, so its callers come first.
    Rule("all_reduce", r"^nccl", under=(r"^(nccl:|c10d::)_?all_?reduce",)),
    Rule("all_gather", r"^nccl", under=(r"^(nccl:|c10d::)_?all_?gather",)),
    Rule("reduce_scatter", r"^nccl", under=(r"^(nccl:|c10d::)_?reduce_scatter",)),
    Rule("all_to_all", r"^nccl", under=(r"^(nccl:|c10d::)_?all_?to_?all",)),
    Rule(UNKNOWN, _inductor("all_reduce|all_gather|reduce_scatter") + rf"(?!.*_({_RMS}))"),
    Rule("all_reduce", r"^(?!triton_).*(all_?reduce|cross_device_reduce)"),
    Rule("all_gather", r"^(?!triton_).*all_?gather"),
    Rule("reduce_scatter", r"^(?!triton_).*reduce_?scatter"),
    Rule("broadcast", r"^nccl.*Broadcast"),
    Rule("send_recv", r"^nccl.*SendRecv"),
    # Training. These callers own even the GEMMs that they launch.
    Rule("optimizer", under=(rf"^{OPTIMIZER_STEP}|^aten::_fused_(adam|sgd|adagrad)",)),
    Rule("optimizer", r"FusedAdam|FusedSgd|AdamFunctor"),
    Rule("loss", under=(r"^aten::(cross_entropy_loss|nll_loss)|CrossEntropy\w*Function",)),
    Rule("loss", r"cross_entropy|nll_loss"),
    # As in `run`, a gradient sum is an op's own if that op read the tensor twice, which a projection never does.
    Rule("autograd", under=(f"^{GRADIENT_SUM}$", rf"^aten::linear$|^{IDIOM}linear$")),
    *(Rule(op, under=(f"^{IDIOM}{op}$",)) for op in dict.fromkeys(idiom.op for idiom in IDIOMS)),
    Rule("autograd", under=(rf"^({GRADIENT_SUM}|torch::autograd::AccumulateGrad)$",)),
    # A recurrence's function owns the norms and copies that it makes of its inputs.
    Rule("gdn", under=(r"GatedDeltaRuleFunction",)),
    Rule("kda", under=(r"KDAFunction",)),
    Rule("comba", under=(r"CombaFunction",)),
    Rule("dplr", under=(r"DPLRDeltaRuleFunction",)),
    Rule("ssd", under=(r"^MambaChunkScanCombinedFn",)),
    # Inductor names a kernel for all that went into it, even for its inputs' makers, so no later rule may see one.
    Rule(UNKNOWN, _inductor(_RMS, "cat|cos|sin|neg|index|index_select|embedding|sigmoid|gelu")),
    Rule("gated_norm", _inductor(_RMS, "silu")),
    Rule("norm", _inductor(_RMS)),
    Rule(UNKNOWN, _inductor("silu", "convolution")),
    Rule("swiglu", _inductor("silu", "mul")),
    Rule("embedding", _inductor("embedding")),
    Rule(UNKNOWN, _inductor()),
    # Ours. `layersim_activation` serves three ops, and the names of the others fit the rules below.
    Rule("norm", r"^layersim_(add|adaptive)_norm"),
    Rule("gated_norm", r"^layersim_gated_norm"),
    Rule("conv", r"^layersim_conv"),
    Rule("gdn_inputs", r"^layersim_gdn_inputs"),
    Rule("moe", r"^layersim_(experts_(up|down)|(count|place)_rows)"),
    # Experts.
    Rule("route", r"topkGating|moeTopK|moeSoftmax|grouped_topk|moe_fused_gate"),
    Rule("moe_sum", r"moe_sum|finalizeMoeRouting"),
    Rule("moe", rf"{_EXPERT_GEMM}|moe_align_block_size|count_and_sort_expert_tokens"),
    Rule("moe", _ACTIVATION, after=_EXPERT_GEMM),
    Rule("moe", under=(r"^aten::_(scaled_)?grouped_mm|::(inplace_|outplace_)?fused_experts$",)),
    # Other recurrences. The kernels that delta rules share are evidence only where the trace has one such rule.
    Rule("ssd", r"^_(chunk_(cumsum|state|scan)|state_passing|bmm_chunk)_\w*kernel"),
    *(Rule(op, _SCANS[op]) for op in _OTHER_SCANS),
    *(Rule(op, _SCAN_PARTS, beside=_SCANS[op], without=_scans_but(op)) for op in _OTHER_SCANS),
    Rule(UNKNOWN, _SCAN_PARTS, beside=_scans_but("gdn")),
    # Gated DeltaNet.
    Rule("conv", r"causal_conv1d"),
    Rule("conv", r"conv_depthwise", under=(r"^aten::conv1d$",)),
    Rule("gdn_inputs", r"fused_post_conv|fused_gdn_gating|fused_qkvzba_split"),
    Rule("gdn_inputs", r"^l2norm_(fwd|bwd)", beside=_DELTA_RULE),
    Rule("gdn", _DELTA_RULE),
    # Other linear attentions launch these too.
    Rule(
        "gdn",
        r"^(chunk_(fwd_kernel_o|bwd_kernel_d|local_cumsum|scaled_dot_kkt)|recompute_w_u|prepare_wy_repr|solve_tril"
        r"|merge_16x16_to|tilelang_(chunk_local_cumsum|correct_h0|get_warmup_chunks|kkt_solve|prepare_d?h"
        r"|group_reduce_vector))",
        beside=_DELTA_RULE,
    ),
    # vLLM gathers the states and zeroes the new ones; afterwards it scatters them and copies the output.
    Rule("state_load", under=(_GDN_CORE, r"^aten::(index|bitwise_not|masked_fill_)$")),
    Rule("state_store", under=(_GDN_CORE, r"^aten::index_put_$")),
    Rule("state_store", r"^Memcpy DtoD", under=(_GDN_CORE,), after=r"index_put"),
    # Attention.
    Rule(
        "attention",
        r"FlashAttn|FlashAttention|flash_(fwd|bwd)|_sdpa_|fmha|(Prefill|Decode)With\w*KVCache|paged_attention"
        r"|^kernel_unified_attention|prepare_varlen_num_blocks|cudnn::fusion::(compute_dot_do_o|convert_dq)"
        r"|^triton_tem_fused\w*flex_attention",
    ),
    Rule("rotary", r"rotary|(\b|_)m?rope(\b|_)|QKNormRope"),
    Rule("kv_cache", r"reshape_and_cache|concat_and_cache|store_kv_?cache|set_\w*kv_buffer|AppendPagedKVCache"),
    Rule("attention", under=(r"^aten::_?scaled_dot_product\w*attention|^_vllm_fa\d_C::|^flash_attn\w*::|^FlashAttn",)),
    # Norms and activations. `layer_norm_fwd_kernel` is gated in one engine and plain in another.
    Rule("gated_norm", r"norm_gated"),
    Rule("gated_norm", under=(r"^nn\.Module: \w*NormGated|NormGatedFunction",)),
    Rule("norm", r"rms_?norm|vectorized_layer_norm"),
    Rule("norm", under=(r"^aten::(_fused_rms|rms|layer|native_layer)_norm|^nn\.Module: \w*(RMS|Layer)Norm(_\d+)?$",)),
    Rule("swiglu", _ACTIVATION),
    Rule("quantize", r"fp8_quant_kernel|per_(token|tensor)_(group_)?quant|per_tensor_absmax|segmented_max_reduction"),
    Rule("embedding", under=(r"^aten::embedding(_dense_backward|_backward)?$",)),
    # A GEMM is a linear layer's, unless it is batched or a convolution's.
    Rule("linear", under=(r"^aten::linear$",)),
    Rule(UNKNOWN, under=(r"^aten::(bmm|baddbmm|einsum|\w*conv\w*|linalg_\w+|triangular_solve)$",)),
    Rule(UNKNOWN, r"implicit_?(conv)?_?gemm|convolve|fprop|dgrad|wgrad|_bmm_"),
    Rule("linear", under=(r"^aten::(mm|addmm|_scaled_mm)$",)),
    Rule("linear", _GEMM),
    # A gradient that has to be copied into the layout of a view between two ops.
    Rule("autograd", under=(r"^ViewBackward0$",)),
)
