"""Prints tests/data/fla_parameters.json: the sizes of fla's own layers, for tests that run without fla."""

import json
import warnings
from importlib import metadata
from typing import Any

import torch
from fla.layers import Comba, KimiDeltaAttention, RWKV7Attention

# Hidden size, key heads, value heads, key size and value size.
DELTA_SIZES = ((4096, 16, 32, 128, 128), (1024, 6, 6, 64, 128))
# Hidden size, key size and value size. fla makes the keys as wide as the hidden size.
DPLR_SIZES = ((4096, 128, 128), (1024, 64, 128))


def entry(layer: torch.nn.Module, hidden: int, **block: Any) -> dict[str, Any]:
    count = sum(parameter.numel() for parameter in layer.parameters())
    return {"layer": type(layer).__name__, "hidden": hidden, "block": block, "parameters": count}


def main() -> None:
    warnings.simplefilter("ignore")
    found = []
    for hidden, key_heads, value_heads, key_dim, value_dim in DELTA_SIZES:
        sizes = {"key_heads": key_heads, "value_heads": value_heads, "key_dim": key_dim, "value_dim": value_dim}
        for name, kind in (("kda", KimiDeltaAttention), ("comba", Comba)):
            layer = kind(hidden, value_dim / key_dim, key_dim, key_heads, value_heads)
            found.append(entry(layer, hidden, type=name, **sizes))
    for hidden, key_dim, value_dim in DPLR_SIZES:
        heads = hidden // key_dim
        # Without a layer index it is a layer after the first, and is left uninitialised.
        layer = RWKV7Attention(hidden_size=hidden, head_dim=key_dim, value_dim=heads * value_dim)
        found.append(entry(layer, hidden, type="dplr", heads=heads, key_dim=key_dim, value_dim=value_dim))
    source = f"flash-linear-attention {metadata.version('flash-linear-attention')} (MIT), fla.layers"
    print(json.dumps({"source": source, "script": "scripts/count_fla_parameters.py", "layers": found}, indent=1))


if __name__ == "__main__":
    main()
