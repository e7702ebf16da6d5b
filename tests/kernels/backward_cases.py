"""Ops and shapes for the tests of the training kernels."""

from layersim.spec.calls import Shape


def fused(tokens, lengths=(), **parts):
    sizes = {f"{part}.{name}": size for part, own in parts.items() for name, size in own.items()}
    return Shape.of(tokens, lengths, (0,) * len(lengths), **sizes)


def experts(tokens, hidden, width, total, held, top_k, **shared):
    """`shared` is a size of `moe_sum`; without it, the sum is `moe_add`."""
    both = {"hidden": hidden, "top_k": top_k}
    shape = fused(tokens, moe=both | {"width": width, "experts": total, "held": held}, moe_sum=both | shared)
    return "moe+moe_sum" if shared else "moe+moe_add", shape


def conv_gdn(lengths, key_heads, key_dim, value_heads, value_dim, width=4, no_cache=True):
    heads = {"key_heads": key_heads, "key_dim": key_dim, "value_heads": value_heads, "value_dim": value_dim}
    conv = {"channels": 2 * key_heads * key_dim + value_heads * value_dim, "width": width, "no_cache": no_cache}
    return "conv+gdn_inputs", fused(sum(lengths), lengths, conv=conv, gdn_inputs=heads)
