"""An idiom is the sequence of ATen operators by which eager PyTorch computes one of our ops.

Eager kernels are generic, so the order of the operators is the only evidence of the op.

A pattern is a regular expression over operators, with views and casts left out. A word is an ATen operator without
its prefix, or one of `SYNONYMS`. Square brackets hold what the op claims; the rest is context. Idioms are tried in
order, and what one has claimed reads from then on as its op in capitals. `plain` is any unclaimed word but `linear`.

Matching stays linear in time only while repetitions are bounded, or begin at a claimed operator that they cannot pass.
"""

from typing import NamedTuple


class Idiom(NamedTuple):
    op: str
    pattern: str


CASTS = frozenset({"to", "_to_copy", "type_as"})
VIEWS = frozenset(
    {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"t", "mT", "transpose", "permute", "expand", "expand_as", "contiguous", "clone", "alias", "detach"}
    | {"slice", "narrow", "select", "chunk", "split", "split_with_sizes", "unbind", "empty", "empty_like", "lift_fresh"}
)
"""This includes allocations, and copies that only change a layout."""

SYNONYMS = {
    "pow": r"^aten::square$",
    "matmul": r"^aten::bmm$",
    "cat": r"^aten::(concat|stack)$",
    "pad": r"^aten::constant_pad_nd$",
    "grouped_mm": r"^aten::_grouped_mm$",
    "cross_entropy": r"^aten::cross_entropy_loss$",
    "fused_norm": r"^aten::(rms|layer)_norm$|RMSNormFunction$",
    "fused_attention": r"^aten::scaled_dot_product_attention$|^FlashAttn\w*Func$",
    "delta_rule": r"GatedDeltaRuleFunction$",
}
"""Other names that a word stands for."""

SLICED_MUL = "sliced_mul"
"""A `mul` straight after a slice. Only this distinguishes a partial rotation's `cat` from a KV cache's."""

_AFTER_PROJECTION = "(?<=linear|LINEAR)"
_PROJECTION = "(linear|LINEAR{6,7})"
_RMS = "(pow mean add (rsqrt mul|sqrt div) (add? mul)?)"
_NORM = f"({_RMS}|fused_norm)"
_TURN = "(neg cat mul add|mul sub mul mul add cat)"
"""What follows a rotation's first product."""
_DECAY = "(exp neg add softplus mul|add softplus exp (neg mul|mul neg))"

IDIOMS = (
    # A low-rank adapter ends in an add, which must not pass for a residual.
    Idiom("linear", "[linear dropout? linear linear mul add]"),
    Idiom("loss", "[linear? pad? cross_entropy]"),
    Idiom("loss", "[linear (div tanh mul|mul|div) pad?] LOSS"),
    # Attention. As in `run`, the norms of q and k are part of `rotary`.
    Idiom("rotary", f"[{SLICED_MUL} {_TURN} (cat mul {_TURN} cat|mul {_TURN} cat cat)]"),
    Idiom("rotary", f"[mul {_TURN}]"),
    Idiom("rotary", f"{_AFTER_PROJECTION} [{_NORM}] {_PROJECTION}? [{_NORM}] {_PROJECTION}? ROTARY"),
    Idiom("rotary", "[(matmul|mul) cat? cos mul? sin mul? (copy{1,3} cat){0,2}]"),
    Idiom("attention", "[fused_attention|matmul (mul|div)? (add|masked_fill)? softmax dropout? matmul]"),
    Idiom("kv_cache", "ROTARY [cat cat] ATTENTION"),
    Idiom("attention_gate", "ATTENTION [sigmoid mul]"),
    # Gated DeltaNet. Without a kernel, the delta rule is all that lies between its inputs and its norm.
    Idiom("gated_norm", f"[{_RMS} (silu|sigmoid) mul|(?<!linear|LINEAR) silu mul {_RMS}]"),
    Idiom("conv", "[pad? conv1d silu] (?=plain{0,12} softplus)"),
    Idiom("gdn_inputs", f"[sigmoid {_DECAY} repeat_interleave{{0,2}}]"),
    Idiom("gdn_inputs", f"[{_DECAY} sigmoid? repeat_interleave{{0,2}}] delta_rule"),
    Idiom("gdn", "[delta_rule]"),
    Idiom("gdn", "GDN_INPUTS (?=plain{0,40} cumsum) [plain+] GATED_NORM"),
    # Experts.
    Idiom("route", "linear [softmax topk (sum div)?]"),
    Idiom("moe", "ROUTE [plain{0,24} grouped_mm plain{1,6} grouped_mm plain{0,8}?] sum"),
    Idiom("moe_sum", "MOE [sum] (linear [sigmoid mul add])?"),
    # Activations.
    Idiom("swiglu", f"{_AFTER_PROJECTION} [silu] {_PROJECTION}? [mul]"),
    Idiom("gelu", f"{_AFTER_PROJECTION} [gelu] ({_PROJECTION}? [mul])? (?=linear|LINEAR)"),
    # The residual add belongs to the norm, even where a checkpoint's end or a hook comes between them.
    Idiom("norm", f"[add? {_NORM}]"),
    Idiom("norm", f"(SWIGLU|GELU) {_PROJECTION} dropout? [add]"),
    Idiom("norm", "NORM [add] (?=linear|LINEAR)"),
)
