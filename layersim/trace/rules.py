"""Which op a kernel belongs to, in a trace without our labels. The first rule that fits decides.

A rule needs evidence in a name or an idiom. A kernel that several ops could have launched fits none, and stays unknown.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from layersim.spec.results.analysis import UNKNOWN
from layersim.trace import kernel_names as names
from layersim.trace.idioms import IDIOMS
from layersim.trace.kernel_names import any_of, excluding, inductor

_COLLECTIVE_CALLS = {
    "all_reduce": "all_?reduce",
    "all_gather": "all_?gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_?to_?all",
    "broadcast": "broadcast",
    "send_recv": "send|recv",
}
"""How the operator that asks for each collective is named."""
OTHER_COLLECTIVE = "collective"
"""A kernel of NCCL, when neither its name nor its callers say which collective it ran."""
COLLECTIVES = frozenset({*_COLLECTIVE_CALLS, OTHER_COLLECTIVE})
OPTIMIZER_STEP = "Optimizer.step#"
IDIOM = "idiom of "
"""This prefix and an op's name are added to the callers of each operator in one of that op's idioms."""
GRADIENT_SUM = "gradient sum"
"""This is added to the callers of the add that autograd makes for a tensor that was read twice."""


@dataclass(frozen=True)
class Rule:
    """The fields after `op` are case-insensitive regular expressions. All that are given must match."""

    op: str
    kernel: str = ""
    under: tuple[str, ...] = ()
    """Each must match some caller. A backward kernel also has the callers of the forward op that caused it."""
    after: str = ""
    """This must match the previous kernel on the same stream."""
    beside: str = ""
    """This must match some kernel of the trace."""
    without: str = ""
    """This must match no kernel of the trace."""

    def applies(self, kernels: Collection[str]) -> bool:
        """Whether the rule can be used in a trace with these kernels."""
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


_GDN_CORE = r"gdn_attention_core"
_RMS = r"rms_norm|layer_norm|mean_\w*rsqrt"
_OTHER_SCANS = ("kda", "comba", "dplr")


def _scans_but(op: str) -> str:
    return "|".join(kernels for other, kernels in names.SCANS.items() if other != op)


def _calling(collective: str) -> tuple[str]:
    return (rf"^(nccl:|(\w*c10d\w*|vllm|sglang)::)(_|inplace_|outplace_|reg_)?({_COLLECTIVE_CALLS[collective]})",)


def _on_its_own(kernel: str) -> str:
    """A GEMM's name may list what is fused into it, and nearly all of its time is still the GEMM's."""
    return excluding(kernel, names.GEMM)


RULES = (
    # NCCL's kernel names can show another collective than the one that ran, so its callers come first. A collective
    # also owns the copies into and out of its buffers.
    *(Rule(op, any_of(names.NCCL, "^Memcpy"), under=_calling(op)) for op in _COLLECTIVE_CALLS),
    Rule(UNKNOWN, inductor("all_reduce|all_gather|reduce_scatter") + rf"(?!.*_({_RMS}))"),
    Rule("all_reduce", excluding(r"(?<!sm)all_?reduce|cross_device_reduce", "^triton_")),
    Rule("all_gather", excluding(r"(?<!sm)all_?gather", "^triton_")),
    Rule("reduce_scatter", excluding(r"reduce_?scatter", "^triton_")),
    Rule("all_to_all", excluding(names.ALL_TO_ALL, "^triton_")),
    Rule("broadcast", names.NCCL + ".*Broadcast"),
    Rule("send_recv", names.NCCL + ".*SendRecv"),
    Rule(OTHER_COLLECTIVE, names.NCCL),
    # Training. These callers own even the GEMMs that they launch.
    Rule("optimizer", under=(rf"^{OPTIMIZER_STEP}|^aten::_fused_(adam|sgd|adagrad)",)),
    Rule("optimizer", r"FusedAdam|FusedSgd|AdamFunctor"),
    Rule("loss", under=(r"^aten::(cross_entropy_loss|nll_loss)|CrossEntropy\w*Function",)),
    Rule("loss", r"cross_entropy|nll_loss"),
    # As in `run`, a gradient sum is an op's own if that op read the tensor twice, which a projection never does.
    Rule("autograd", under=(f"^{GRADIENT_SUM}$", rf"^aten::(linear|addmm)$|^{IDIOM}linear$")),
    *(Rule(op, under=(f"^{IDIOM}{op}$",)) for op in dict.fromkeys(idiom.op for idiom in IDIOMS)),
    Rule("autograd", under=(rf"^({GRADIENT_SUM}|torch::autograd::AccumulateGrad)$",)),
    # A recurrence's function owns the norms and copies that it makes of its inputs.
    Rule("gdn", under=(r"GatedDeltaRuleFunction",)),
    Rule("kda", under=(r"KDAFunction",)),
    Rule("comba", under=(r"CombaFunction",)),
    Rule("dplr", under=(r"DPLRDeltaRuleFunction",)),
    Rule("ssd", under=(r"^MambaChunkScanCombinedFn",)),
    # Inductor names a kernel after its fused ops and even its inputs' ops, so later rules must not see it.
    Rule(UNKNOWN, inductor(_RMS, "cat|cos|sin|neg|index|index_select|embedding|sigmoid|gelu")),
    Rule("gated_norm", inductor(_RMS, "silu")),
    Rule("norm", inductor(_RMS)),
    Rule(UNKNOWN, inductor("silu", "convolution")),
    Rule("swiglu", inductor("silu", "mul")),
    Rule("gelu", inductor("gelu", "mul")),
    Rule("embedding", inductor("embedding")),
    Rule(UNKNOWN, inductor()),
    # Ours. A kernel that serves several ops has no rule, and the names of the others fit the rules below.
    Rule("norm", r"^layersim_(add|adaptive)_norm"),
    Rule("gated_norm", r"^layersim_gated_norm"),
    Rule("conv", r"^layersim_(train_)?conv"),
    Rule("gdn_inputs", r"^layersim_(gdn_inputs|gates)"),
    Rule("gdn", r"^layersim_gdn_step"),
    Rule("linear", r"^layersim_(skinny_linear|router)"),
    Rule("route", r"^layersim_(route|top_experts)"),
    Rule("moe_sum", r"^layersim_(moe_add|experts_sum|start_sum|shared_gate)"),
    Rule("moe", r"^layersim_(experts?_|choice_|(count|place)_rows)"),
    Rule("attention", r"^layersim_attend"),
    Rule("kv_cache", r"^layersim_kv_cache"),
    Rule("optimizer", r"^layersim_adamw"),
    # Experts.
    Rule("route", names.ROUTE),
    Rule("moe_sum", names.EXPERT_SUM),
    # `triton_kernels` has one kernel for two sums: over the first GEMM's splits, and over each token's experts.
    Rule("moe", r"^_reduce(_grouped)?$", after=names.OGS_GEMM + ".*swiglu"),
    Rule("moe_sum", r"^_reduce(_grouped)?$", beside=names.OGS_GEMM),
    Rule("moe", any_of(names.EXPERT_GEMM, names.EXPERT_STEPS)),
    Rule("moe", _on_its_own(names.ACTIVATION), after=names.EXPERT_GEMM),
    Rule("moe", under=(r"^aten::_(scaled_)?grouped_mm|::(inplace_|outplace_)?fused_experts$",)),
    # Other recurrences. The kernels that delta rules share are evidence only where the trace has one such rule.
    Rule("ssd", names.SSD),
    *(Rule(op, names.SCANS[op]) for op in _OTHER_SCANS),
    *(Rule(op, names.SCAN_PARTS, beside=names.SCANS[op], without=_scans_but(op)) for op in _OTHER_SCANS),
    Rule(UNKNOWN, names.SCAN_PARTS, beside=_scans_but("gdn")),
    # Gated DeltaNet.
    Rule("conv", r"causal_conv1d"),
    Rule("conv", r"conv_depthwise", under=(r"^aten::conv1d$",)),
    Rule("gdn_inputs", r"fused_post_conv|fused_gdn_gating|fused_qkvzba_split"),
    Rule("gdn_inputs", r"^l2norm_(fwd|bwd)", beside=names.DELTA_RULE),
    Rule("gdn", names.DELTA_RULE),
    # Other linear attentions launch these too.
    Rule(
        "gdn",
        r"^(chunk_(fwd_kernel_o|bwd_kernel_d|local_cumsum|scaled_dot_kkt)|recompute_w_u|prepare_wy_repr|solve_tril"
        r"|merge_16x16_to|tilelang_(chunk_local_cumsum|correct_h0|get_warmup_chunks|kkt_solve|prepare_d?h"
        r"|group_reduce_vector))",
        beside=names.DELTA_RULE,
    ),
    # vLLM gathers the states and zeroes the new ones; afterwards it scatters them and copies the output.
    Rule("state_load", under=(_GDN_CORE, r"^aten::(index|bitwise_not|masked_fill_)$")),
    Rule("state_store", under=(_GDN_CORE, r"^aten::index_put_$")),
    Rule("state_store", r"^Memcpy DtoD", under=(_GDN_CORE,), after=r"index_put"),
    # Attention.
    Rule("attention", names.ATTENTION),
    # The Triton kernel for prefills has this bare name in both engines.
    Rule("attention", r"^_fwd_kernel$", under=(r"^nn\.Module: RadixAttention|::unified_attention",)),
    Rule("attention", r"^_fwd_kernel$", beside=r"^create_flashinfer_kv_indices|^kernel_paged_attention"),
    Rule("rotary", _on_its_own(names.ROTARY)),
    Rule("kv_cache", names.KV_CACHE),
    # vLLM's kernels around MLA's prefill, and those of MiniMax-M2's q/k norm.
    Rule("kv_cache", r"gather_and_maybe_dequant_cache"),
    Rule("attention", r"^mask_empty_context_kernel|ConcatMLAK"),
    Rule("rotary", r"^_minimax_(qk_var|rms_apply)_kernel"),
    Rule("attention", under=(r"^aten::_?scaled_dot_product\w*attention|^_vllm_fa\d_C::|^flash_attn\w*::|^FlashAttn",)),
    # Norms and activations. `layer_norm_fwd_kernel` is gated in one engine and plain in another.
    Rule("gated_norm", r"norm_gated"),
    Rule("gated_norm", under=(r"^nn\.Module: \w*NormGated|NormGatedFunction",)),
    Rule("norm", _on_its_own(names.NORM)),
    Rule("norm", under=(r"^aten::(_fused_rms|rms|layer|native_layer)_norm|^nn\.Module: \w*(RMS|Layer)Norm(_\d+)?$",)),
    # One kernel serves every gated activation, and its template arguments say which.
    Rule("gelu", "^(?=.*ge(lu|glu))" + _on_its_own(names.ACTIVATION)),
    Rule("swiglu", _on_its_own(names.ACTIVATION)),
    Rule("quantize", r"scale_1x128_kernel"),  # Its namespace is named for the GEMM that it feeds.
    Rule("quantize", _on_its_own(names.QUANTIZE)),
    Rule("embedding", under=(r"^aten::embedding(_dense_backward|_backward)?$",)),
    # A GEMM is a linear layer's, unless it is batched or a convolution's.
    Rule("linear", under=(r"^aten::linear$",)),
    Rule(UNKNOWN, under=(r"^aten::(bmm|baddbmm|einsum|\w*conv\w*|linalg_\w+|triangular_solve)$",)),
    Rule(UNKNOWN, names.NOT_A_PROJECTION),
    Rule("linear", under=(r"^aten::(mm|addmm|_scaled_mm)$",)),
    Rule("linear", names.GEMM),
    # A gradient that has to be copied into the layout of a view between two ops.
    Rule("autograd", under=(r"^ViewBackward0?$",)),
)
