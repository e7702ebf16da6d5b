"""Prints the table in docs/flashqla.md, from the shipped H200 data: `python scripts/flashqla_worth.py`."""

import os

import layersim
from layersim.spec.models.catalog import model_names
from layersim.spec.request.values import GATES

LENGTHS = (8192, 32768)
RIVALS = ("fla", "flashinfer")


def speedups(model: str, tp: int, tokens: int, rival: str) -> tuple[str, str]:
    """Of the kernel and of the model, each as a range over the gate settings."""
    found = [
        layersim.compare(model, tp=tp, seqlens=tokens, gpu="h200", gates=gates, backends={"gdn": [rival, "flash_qla"]})
        for gates in GATES
    ]
    kernel = sorted(each.variants[1].op_speedup or 0 for each in found)
    whole = sorted((each.variants[1].speedup or 0) - 1 for each in found)
    return _span(f"{kernel[0]:.1f}", f"{kernel[-1]:.1f}") + "x", _span(f"{whole[0]:+.1%}", f"{whole[-1]:+.1%}")


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def tables() -> str:
    lines = []
    for tokens in LENGTHS:
        heads = [f"{what} over {rival}" for rival in RIVALS for what in ("Kernel", "Model")]
        lines += [f"## {tokens:,} tokens", "", f"| Size | TP | {' | '.join(heads)} |", "|---" * 6 + "|"]
        for model in (name for name in model_names() if name.startswith("qwen35")):
            for tp in (1, 2, 4, 8):
                cells = [cell for rival in RIVALS for cell in speedups(model, tp, tokens, rival)]
                lines.append(f"| {model.removeprefix('qwen35-').upper()} | {tp} | {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    os.environ["LAYERSIM_STORE"] = os.devnull
    print(tables(), end="")
