"""Ops with their shapes, for the tests of the prefill, decode and training kernels."""

from layersim.spec.calls import Shape

BLOCKS = {"by_row": False, "by_block": True}
GDN_STEP = "conv_decode+gdn_decode+gated_norm"


def fused(tokens, lengths=(), prefixes=(), **parts):
    sizes = {f"{part}.{name}": size for part, own in parts.items() for name, size in own.items()}
    return Shape.of(tokens, lengths, prefixes, **sizes)


def decode_backend(op):
    return "triton_decode" if op in ("moe", "route") else "triton"


def experts(op, tokens, hidden, width, total, held, top_k, shared=True):
    both = {"hidden": hidden, "top_k": top_k}
    moe = both | {"width": width, "experts": total, "held": held} | (BLOCKS if "fp8" in op else {})
    if "+" not in op:
        return op, Shape.of(tokens, **moe)
    return op, fused(tokens, moe=moe, moe_sum=both | ({"shared": shared} if op.endswith("moe_sum") else {}))


def projection(op, tokens, inputs, outputs):
    linear = {"inputs": inputs, "outputs": outputs}
    if op == "linear":
        return op, Shape.of(tokens, **linear)
    second = {"swiglu": {"width": outputs // 2}} if op == "linear+swiglu" else {"moe_sum": {"hidden": outputs}}
    return op, fused(tokens, linear=linear, **second)


def router(tokens, inputs, experts, top_k):
    route = {"experts": experts, "top_k": top_k, "renormalize": True}
    return "linear+route", fused(tokens, linear={"inputs": inputs, "outputs": experts}, route=route)


def gdn_sizes(key_heads, key_dim, value_heads, value_dim, width=4):
    heads = {"key_heads": key_heads, "key_dim": key_dim, "value_heads": value_heads, "value_dim": value_dim}
    return {"channels": 2 * key_heads * key_dim + value_heads * value_dim, "width": width}, heads


def conv_gdn(lengths, *sizes, prefixes=None):
    """Without prefixes, it is the call of a training step."""
    conv, heads = gdn_sizes(*sizes)
    conv |= {} if prefixes else {"no_cache": True}
    return "conv+gdn_inputs", fused(sum(lengths), lengths, prefixes or (0,) * len(lengths), conv=conv, gdn_inputs=heads)


def gdn_step(sequences, padding, *sizes, **options):
    conv, heads = gdn_sizes(*sizes)
    norm = {"heads": heads["value_heads"], "dim": heads["value_dim"]}
    return GDN_STEP, fused(sequences + padding, (1,) * sequences, conv=conv, gdn=heads | options, gated_norm=norm)


def attention(contexts, padding, **heads):
    return "attention_decode", Shape.of(len(contexts) + padding, (1,) * len(contexts), contexts, **heads)
