"""Ops with their shapes, for the tests of the decode kernels."""

from layersim.spec.calls import Shape

GDN = "conv_decode+gdn_decode+gated_norm"


def backend_name(op):
    return "triton_decode" if op in ("moe", "route") else "triton"


def of_part(part, **sizes):
    return {f"{part}.{name}": size for name, size in sizes.items()}


def projection(op, tokens, inputs, outputs):
    if op == "linear":
        return op, Shape.of(tokens, inputs=inputs, outputs=outputs)
    second = {"swiglu.width": outputs // 2} if op == "linear+swiglu" else {"moe_sum.hidden": outputs}
    return op, Shape.of(tokens, **of_part("linear", inputs=inputs, outputs=outputs), **second)


def router(tokens, inputs, experts, top_k):
    route = of_part("route", experts=experts, top_k=top_k, renormalize=True)
    return "linear+route", Shape.of(tokens, **of_part("linear", inputs=inputs, outputs=experts), **route)


def experts(tokens, width, experts, held, top_k, hidden=256):
    return "moe", Shape.of(tokens, hidden=hidden, width=width, experts=experts, held=held, top_k=top_k)


def gdn(sequences, padding, **heads):
    values = heads["value_heads"] * heads["value_dim"]
    conv = of_part("conv", channels=2 * heads["key_heads"] * heads["key_dim"] + values, width=4)
    norm = of_part("gated_norm", heads=heads["value_heads"], dim=heads["value_dim"])
    return GDN, Shape.of(sequences + padding, (1,) * sequences, **conv, **of_part("gdn", **heads), **norm)


def attention(contexts, padding, **heads):
    return "attention_decode", Shape.of(len(contexts) + padding, (1,) * len(contexts), contexts, **heads)
