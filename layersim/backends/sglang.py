"""The kernels in SGLang's own package: Triton, and a few in CUDA that nvcc compiles on first use."""

from functools import cache as once
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from layersim.backends.base import Library
from layersim.backends.imports import is_module, skip_init
from layersim.backends.limits import at_most, multiple_of, offsets_fit, one_of
from layersim.backends.shared import batched, expert_map, fp32_table
from layersim.backends.tuning import tuned_at
from layersim.ops.batch import Batch
from layersim.ops.gdn import split_heads
from layersim.ops.scan import CHUNK_TOKENS, qkv_channels
from layersim.spec.calls import Shape

LIBRARY = Library("sglang", ("sglang",), "sglang")
UNRUN_PACKAGES = (
    "sglang",
    "sglang.srt.layers.deep_gemm_wrapper",
    "sglang.srt.layers.moe",
    "sglang.srt.layers.moe.moe_runner",
    "sglang.srt.layers.moe.moe_runner.triton_utils",
)
"""Their `__init__` files patch transformers and import most of the server, which the kernels do not need."""
SETTINGS = SimpleNamespace(enable_deterministic_inference=False, cuda_graph_config=None)
"""The only server settings that the kernels' wrappers read. They are used unless a server has set its own."""
FUSED_SPLIT_CHANNELS = 8192
GRID_ROWS = 65535
"""CUDA's limit on a grid's second and third axes."""


@once
def _module(*names: str) -> ModuleType:
    """Imports the first of these that exists. SGLang's versions keep some kernels in different modules."""
    import triton

    # SGLang swaps this for a function that other libraries' kernels could not call.
    original = triton.next_power_of_2
    try:
        for package in UNRUN_PACKAGES:
            skip_init(package)
        _configure(import_module("sglang.srt.runtime_context"))
        return import_module(next(filter(is_module, names), names[0]))
    finally:
        triton.next_power_of_2 = original


def _configure(context: ModuleType) -> None:
    try:
        context.get_server_args()
    except ValueError:
        context.get_context().set_server_args(SETTINGS)


@LIBRARY.backend("embedding", "_vocab_parallel_embedding_kernel")
def embedding(ids: Tensor, weight: Tensor, first: int) -> Tensor:
    lookup = _module("sglang.kernels.ops.embeddings.vocab_parallel_embedding").vocab_parallel_embedding
    end = first + len(weight)
    return lookup(ids, weight, first, end, 0, end, end)


def _conv_grid_fits(shape: Shape) -> str | None:
    most = 8 * GRID_ROWS
    return None if max(shape.lengths) <= most else f"it takes sequences of {most:,} tokens at most; use --chunk"


CONV_LIMITS = one_of("width", 2, 3, 4), offsets_fit(lambda s: s["channels"]), _conv_grid_fits


def _conv_caveat(shape: Shape) -> str:
    copies = "SGLang copies q, k, v and z out of their projection, so its conv and gated_norm each include a copy"
    return "" if shape.get("bias", 0) else copies


@LIBRARY.backend("conv", "_causal_conv1d_fwd_kernel", limits=CONV_LIMITS, options=("bias",), caveat=_conv_caveat)
def conv(x: Tensor, weight: Tensor, cache: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
    # SGLang's GDN layer copies x out of its projection. Its Mamba2 layer, which has the bias, does not.
    x = x.contiguous() if bias is None else x
    convolve = _module("sglang.kernels.ops.mamba.causal_conv1d_triton").causal_conv1d_fn
    return convolve(x.T, weight, bias, cache.mT, batch.cu_seqlens, batch.lengths, batch.slots, batch.continues).T


def _split_path(shape: Shape) -> tuple[str, tuple[float, ...]]:
    return "fused" if qkv_channels(shape) <= FUSED_SPLIT_CHANNELS else "copies", ()


@LIBRARY.backend("gdn_inputs", "fused_gdn_gating_kernel", limits=(offsets_fit(qkv_channels),), path=_split_path)
def gdn_inputs(
    qkv: Tensor, ba: Tensor, a_log: Tensor, dt_bias: Tensor, key_heads: int, key_dim: int
) -> tuple[Tensor, ...]:
    q, k, v = split_heads(qkv, key_heads, key_dim, len(a_log))
    if qkv.shape[1] <= FUSED_SPLIT_CHANNELS:
        fused = _module("sglang.jit_kernel.triton.gdn_fused_proj", "sglang.kernels.ops.attention.triton_gdn_fused_proj")
        split = fused.fused_qkv_split_gdn_prefill
        q, k, v = (x[0] for x in split(qkv, key_heads, key_heads, len(a_log), key_dim, key_dim, v.shape[2]))
    b, a = ba.chunk(2, dim=1)
    gating = _module(
        "sglang.kernels.ops.attention.fla.fused_gdn_gating", "sglang.kernels.ops.attention.linear.fused_gdn_gating"
    )
    log_decay, beta = gating.fused_gdn_gating(a_log, a, b, dt_bias)
    l2_normed = _module("sglang.kernels.ops.attention.fla.l2norm").l2norm_fwd
    return l2_normed(q.contiguous()), l2_normed(k.contiguous()), v.contiguous(), log_decay[0], beta[0]


def _scan_fits(shape: Shape) -> str | None:
    heads, key_dim, value_dim = shape["value_heads"], shape["key_dim"], shape["value_dim"]
    chunks = sum(-(-length // CHUNK_TOKENS) for length in shape.lengths)
    if heads * len(shape.lengths) > GRID_ROWS:
        return f"it takes {GRID_ROWS // heads:,} sequences at most; use --chunk"
    if heads * max(shape.tokens * max(key_dim, value_dim), chunks * key_dim * value_dim) > 2**31 or chunks > GRID_ROWS:
        return "its 32-bit offsets do not reach the end of this step; use --chunk or fewer tokens"
    return None


@LIBRARY.backend(
    "gdn",
    "chunk_gated_delta_rule_fwd_kkt_solve_kernel",
    limits=(at_most("key_dim", 256), _scan_fits),
    slow_compile=True,
)
@tuned_at("gdn")
def gdn(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> tuple[Tensor, Tensor]:
    # The scan updates these rows of the states in place.
    rows = batch.memo("sglang states", lambda: torch.arange(len(state), dtype=torch.int32, device=q.device))
    out, *_ = _module("sglang.kernels.ops.attention.fla.chunk").chunk_gated_delta_rule(
        *batched(q, k, v, log_decay, beta), initial_state=state, initial_state_indices=rows, cu_seqlens=batch.cu_seqlens
    )
    return out[0], state


@LIBRARY.backend("gated_norm", "_layer_norm_fwd_1pass_kernel", limits=(offsets_fit(lambda s: s["heads"] * s["dim"]),))
def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    norm = _module("sglang.kernels.ops.attention.fla.layernorm_gated").rms_norm_gated
    return norm(x=x, weight=weight, bias=None, z=z, eps=eps, is_rms_norm=True).flatten(1)


def _has_rotary(shape: Shape) -> str | None:
    if shape["gated"] != (shape["normed"] and shape["zero_centered"]):
        return "it takes zero-centred q/k norms only with an output gate, and a gate only with such norms"
    sizes = (one_of(dim, 64, 128, 256)(shape) for dim in ("head_dim", "rotary_dim"))
    return None if shape["gated"] else next(filter(None, sizes), None)


@LIBRARY.backend(
    "rotary",
    "_fused_qk_rmsnorm_rope_gate_kernel",
    "fused_rope_kernel",
    limits=(_has_rotary, offsets_fit(lambda s: ((1 + s["gated"]) * s["heads"] + 2 * s["kv_heads"]) * s["head_dim"])),
    path=lambda shape: ("fused" if shape["gated"] else "separate", ()),
)
def rotary(*args: Any) -> tuple[Tensor | None, ...]:
    """Qwen3.5's gated heads have one Triton kernel. Other models have a norm and a rotation that work in place."""
    q, k, positions, table, q_weight, k_weight, eps, _ = args
    table, (tokens, kv_heads, dim) = fp32_table(table), k.shape
    if q.shape[2] > dim:
        rotate = _module("sglang.kernels.ops.attention.fused_qk_rmsnorm_rope_gate").fused_qk_gemma_rmsnorm_rope_gate
        sizes = q.shape[1], kv_heads, dim, table.shape[1]
        results = rotate(q.flatten(1), k.flatten(1), q_weight, k_weight, table, positions, eps, *sizes)
        return tuple(result.view(tokens, -1, dim) for result in results)
    if q_weight is not None:
        norm = _module("sglang.jit_kernel.norm", "sglang.kernels.ops.layernorm.norm")
        norm.fused_inplace_qknorm(q, k, q_weight, k_weight, eps)
    turned = (x[..., : table.shape[1]] for x in (q, k))
    rope = _module("sglang.jit_kernel.rope", "sglang.kernels.ops.attention.rope")
    rope.apply_rope_inplace(*turned, table, positions, is_neox=True)
    return q, k, None


@LIBRARY.backend("attention_gate", "_fused_sigmoid_mul_kernel")
def attention_gate(x: Tensor, gate: Tensor) -> Tensor:
    elementwise = _module("sglang.kernels.ops.layernorm.elementwise", "sglang.kernels.ops.elementwise.elementwise")
    return elementwise.fused_sigmoid_mul(x.flatten(1), gate).view(x.shape)


def _activations() -> ModuleType:
    return _module("sglang.jit_kernel.activation", "sglang.kernels.ops.activation.activation")


@LIBRARY.backend("swiglu", "act_and_mul_kernel", limits=(multiple_of("width", 8), offsets_fit(lambda s: s["width"])))
def swiglu(gate_up: Tensor) -> Tensor:
    return _activations().silu_and_mul(gate_up)


@LIBRARY.backend("relu2", "act_kernel", limits=(multiple_of("width", 8), offsets_fit(lambda s: s["width"])))
def relu2(x: Tensor) -> Tensor:
    return _activations().relu2(x)


@LIBRARY.backend("route", "_router_triton_kernel", limits=(offsets_fit(lambda s: s["experts"]),))
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    # SGLang also makes this bias anew in every call.
    bias = logits.new_zeros(logits.shape[1], dtype=torch.float32)
    router = _module("sglang.jit_kernel.moe_fused_gate", "sglang.kernels.ops.moe.moe_fused_gate")
    return router.moe_fused_gate(logits, bias, top_k, "softmax", renormalize=renormalize)


@once
def _tile_files() -> ModuleType:
    files = _module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config")
    # Versions after 0.5.16 read the settings through this function, which fails without a server.
    vars(files)["get_exec"] = lambda: SimpleNamespace(deterministic=SETTINGS)
    return files


def _tiles_used(shape: Shape) -> str:
    sizes = shape["held"], shape["width"], None
    name, tuned = _tile_files().get_config_file_name(*sizes), _tile_files().get_moe_configs(*sizes)
    return f"sglang's experts use the tiles of {name}" if tuned else f"sglang's experts use default tiles: no {name}"


@LIBRARY.backend(
    "moe",
    "fused_moe_kernel",
    limits=(at_most("held", 1023), multiple_of("width", 8), offsets_fit(lambda s: s["top_k"] * s["width"])),
    sensitive=True,
    note=_tiles_used,
)
def experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, first: int, experts: int) -> Tensor:
    """Runs `fused_experts` without its sum, which is `moe_sum`. Its tiles are often far smaller than vLLM's."""
    import triton.language as tl

    (tokens, top_k), (held, hidden, width) = ids.shape, down.shape
    if tuned := _tile_files().get_moe_configs(held, width, None):
        tiles = tuned[min(tuned, key=lambda size: abs(size - tokens))]
    else:
        tiles = _tile_files().get_default_config(tokens, held, width, hidden, top_k, None, False)
    if (places := expert_map(first, held, experts, ids.device)) is not None:
        ids = places[ids]
    align = _module("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size").moe_align_block_size
    assignment = align(ids, tiles["BLOCK_SIZE_M"], held)

    def project(rows: Tensor, weight: Tensor, routed: bool) -> Tensor:
        out = rows.new_empty(tokens, top_k, weight.shape[1])
        _module("sglang.kernels.ops.moe.fused_moe_triton_kernels").invoke_fused_moe_kernel(
            *(rows, weight, None, out, None, None, None, weights, ids, *assignment),
            *(routed, 1 if routed else top_k, tiles, tl.bfloat16),
            **dict.fromkeys(("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
            per_channel_quant=False,
            filter_expert=places is not None,
        )
        return out

    activate, local = _activations().silu_and_mul, None if places is None else ids.flatten()
    return project(activate(project(x, gate_up, False).flatten(0, 1), expert_ids=local), down, True)
