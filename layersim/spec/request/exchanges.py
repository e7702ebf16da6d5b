"""Checks `--cp` and `--all2all` against the mode and the workload, and gives `--all2all` its defaults."""

from collections.abc import Mapping
from typing import Any

from layersim.spec.errors import LayersimError
from layersim.spec.models.blocks import AttentionSpec, DeltaSpec, MlaSpec, SsdSpec
from layersim.spec.models.catalog import Config
from layersim.spec.request.parallelism import DEEPEP, GATHERED, HIGH_THROUGHPUT, LOW_LATENCY, Parallelism

LOW_LATENCY_BUDGET = 256
"""vLLM's default token budget with DeepEP's low-latency mode."""
LOW_LATENCY_TOKENS = 1024
"""The most tokens that a rank may send in that mode, as in SGLang."""


def with_exchange_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Trainers send a token only to its experts' ranks, where engines gather all tokens by default."""
    if given["mode"] == "train" and given.get("expert_ranks", 1) not in (1, given.get("tp", 1)):
        return {"all2all": HIGH_THROUGHPUT, **given}
    if given["mode"] == "serve" and given.get("all2all") == LOW_LATENCY:
        return {"chunk": LOW_LATENCY_BUDGET, **given}
    return given


def check_all2all(config: Config, layout: Parallelism, mode: str, dtype: str, pass_tokens: int) -> None:
    """`pass_tokens` is the most that one replica handles in a pass."""
    if layout.all2all not in (None, GATHERED) and "mxfp4" in config.precision(dtype).dtypes:
        raise LayersimError(f"DeepEP is not modelled for mxfp4 experts; use --all2all {GATHERED}")
    if layout.all2all == LOW_LATENCY and mode == "train":
        raise LayersimError(f"--all2all {LOW_LATENCY} has no backward pass; use {HIGH_THROUGHPUT}")
    check_low_latency(layout, mode, mode == "decode", pass_tokens)


def most_pass_tokens(layout: Parallelism, decode: bool) -> int | None:
    """The most tokens that a replica's exchange takes in a decode step, or in another. None is no limit."""
    return LOW_LATENCY_TOKENS * layout.tp * layout.cp if layout.all2all_in(decode) == LOW_LATENCY else None


def check_low_latency(layout: Parallelism, mode: str, decode: bool, pass_tokens: int) -> None:
    if (most := most_pass_tokens(layout, decode)) is None or pass_tokens <= most:
        return
    way_out = HIGH_THROUGHPUT if decode else f"{DEEPEP}, or a smaller --chunk"
    way_out += f", a lower load, a smaller --draft or --chunk {most}" * (decode and mode == "serve")
    raise LayersimError(
        f"DeepEP's low-latency mode takes at most {LOW_LATENCY_TOKENS:,} tokens from each rank, and a "
        f"{'decode step' if decode else 'pass'} has {-(-pass_tokens // (layout.tp * layout.cp)):,}; "
        f"use --all2all {way_out}"
    )


def check_cp(given: Mapping[str, Any], config: Config, seqlens: tuple[int, ...]) -> None:
    if (cp := given.get("cp", 1)) == 1:
        return
    if given["mode"] not in ("prefill", "train"):
        raise LayersimError(f"--cp is modelled for prefill and training, and not for --mode {given['mode']}")
    if stray := [name for name in ("chunk", "prefix") if given.get(name)]:
        raise LayersimError(f"--cp is not modelled together with --{stray[0]}; leave one of them out")
    specs = config.blocks.values()
    for spec in specs if given["mode"] == "train" else ():
        if isinstance(spec, MlaSpec) or (isinstance(spec, AttentionSpec) and (spec.window or spec.sinks)):
            kind = "MLA" if isinstance(spec, MlaSpec) else "sliding windows" if spec.window else "attention sinks"
            raise LayersimError(f"training with --cp is not modelled for {kind}, which {config.name} has; use --tp")
    parts = 2 * cp
    least = parts * max((spec.conv_width - 1 for spec in specs if isinstance(spec, DeltaSpec | SsdSpec)), default=1)
    if length := next((length for length in seqlens if length % parts or length < least), None):
        raise LayersimError(
            f"--cp {cp} cuts each sequence into {parts:,} equal parts, which does not suit {length:,} tokens; "
            f"pad it to {max(least, -(-length // parts) * parts):,}"
        )
