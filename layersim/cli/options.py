"""The options that several commands share."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated

from typer import Argument, Option

from layersim.spec.errors import LayersimError
from layersim.spec.io.counts import may_be_list
from layersim.spec.request.workload import parse_count

Command = Callable[..., None]

WORKLOAD = "Model and workload"
_work = partial(Option, rich_help_panel=WORKLOAD)
_kernels = partial(Option, rich_help_panel="Kernels and values")
_where = partial(Option, rich_help_panel="Where it runs")
_decode = partial(Option, rich_help_panel="With --mode decode or serve")
_serve = partial(Option, rich_help_panel="With --mode serve")
_train = partial(Option, rich_help_panel="With --mode train")


def batch_count(text: str) -> int:
    return parse_count(text, "--batch")


Model = Annotated[
    str,
    Argument(
        help="A name from `layersim models`, a Hugging Face repository such as Qwen/Qwen3-8B, a YAML file, "
        "a config.json or its folder."
    ),
]
Tp = Annotated[str | None, _work(metavar="N", help="Tensor-parallel ranks (1).")]
TpList = Annotated[str | None, _work(help="Tensor-parallel ranks (1), or a list.")]
Backends = Annotated[
    list[str] | None,
    _kernels(
        "--backend",
        metavar="OP=NAME",
        help="Repeatable. A+B=NAME is one kernel for consecutive ops. NAME may be package.module:function, "
        "path/to/file.py:function, or NAME@VERSION for the stored times of that version.",
    ),
]
WhatIf = Annotated[
    list[str] | None,
    _kernels(
        metavar="OP=GAIN",
        help="Repeatable. Assume a speedup (gdn=2.5x), a slowdown (gdn=0.8x), a time for each call (gdn=95us), "
        "the roofline (moe=roofline), a gain in one block (linear.mlp=1.2x) or a fusion (conv+gdn_inputs=2x).",
    ),
]
Timings = Annotated[
    str | None,
    _kernels(metavar="FILE", help="A CSV of your kernel's own times. `layersim bench --dry-run` lists its shapes."),
]
Kernels = Annotated[bool, Option("--kernels", help="List each op's kernels, and all rows.")]
Plot = Annotated[str, Option(help="The plots' format: png, svg or none.")]
Fresh = Annotated[bool, Option("--fresh", help="Measure saved points again.")]
DryRun = Annotated[bool, Option("--dry-run", help="List the points and stop.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Also write the report as one page that works offline.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Markdown = Annotated[bool, Option("--markdown", help="Print GitHub-flavoured Markdown, as for a pull request.")]
AllRows = Annotated[bool, Option("--all", help="Also list the rows under 0.5%.")]


def _step(
    tp: Annotated[int | None, _work(help="Tensor-parallel ranks (1).")] = None,
    ep: Annotated[bool, _work("--ep", help="Spread whole experts over the ranks.")] = False,
    dp: Annotated[
        str | None, _work(metavar="N", help="Replicas (1). Each runs --seqlens; in serving, they share the requests.")
    ] = None,
    expert_ranks: Annotated[
        str | None, _work(metavar="N", help="Spread whole experts over N of the tp x dp ranks, which exchange tokens.")
    ] = None,
    all2all: Annotated[
        str | None,
        _work(
            help="How they do: allgather_reducescatter (default), deepep_high_throughput (default in training), "
            "deepep_low_latency, or deepep for the mode that suits each step."
        ),
    ] = None,
    cp: Annotated[
        str | None, _work(metavar="N", help="Context-parallel ranks (1), which share each sequence's tokens.")
    ] = None,
    seqlens: Annotated[
        str | None, _work(help="As 8192 (default), 8k, 4x8192 or 28672+4096. In decode, the contexts.")
    ] = None,
    batch: Annotated[
        int, _work(parser=batch_count, metavar="N", help="Repeat the list of lengths, or a robot model's sample.")
    ] = 1,
    mode: Annotated[str, _work(help="prefill, decode, serve or train.")] = "prefill",
    chunk: Annotated[
        str | None, _work(help="Tokens in each pass of a chunked prefill. In serving, a step's token budget (8192).")
    ] = None,
    prefix: Annotated[
        str | None, _work(metavar="N", help="Tokens of each sequence that are cached. The lengths include them.")
    ] = None,
    dtype: Annotated[
        str | None,
        _work(help="bf16, fp16, fp8, fp8-row, fp8-tensor, int4, mxfp4 or nvfp4. The default is the config's."),
    ] = None,
    kv_dtype: Annotated[
        str | None, _work(help="The KV cache's type: bf16 or fp8. The default is the config's.")
    ] = None,
    mixer: Annotated[
        str | None, _work(help="Replace the linear mixer: gdn, kda, comba, dplr, ssd or attention.")
    ] = None,
    views: Annotated[int | None, _work(help="A robot model's camera views.")] = None,
    steps: Annotated[int | None, _work(help="A robot model's denoising steps.")] = None,
    inter_node_bandwidth: Annotated[
        float | None, _work(help="Each GPU's network rate in GB/s. The default is the card's, as 50 for an H200.")
    ] = None,
    preset: Annotated[
        str | None,
        _kernels(
            help="vllm (default), sglang, vla, train (default in training), transformers, torch, fastest or a file."
        ),
    ] = None,
    ssd_chunk: Annotated[
        str | None, _kernels(help="Tokens in each chunk of the SSD scan. The default is the config's.")
    ] = None,
    gates: Annotated[str, _kernels(help="GDN decay: init, decaying, mixed or none.")] = "init",
    routing: Annotated[str, _kernels(help="Experts' loads: random, balanced or skewed.")] = "random",
    seed: Annotated[int, _kernels(help="For the random weights and tokens.")] = 0,
    host_us: Annotated[
        str | None,
        _where(
            metavar="US", help="The engine's host time for each launch outside a CUDA graph; 0 if all runs in graphs."
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        _where(
            help="Estimate for this card: h100, h200, b200, a100, l40s, rtx-pro-6000, one you calibrated, "
            "or a YAML file of its datasheet."
        ),
    ] = None,
    device: Annotated[str | None, _where(help="Really run on cuda or cpu.")] = None,
    layers: Annotated[str | None, _where(help="Layers to build: period, all or a number.")] = None,
    timeout: Annotated[float | None, _where(help="Seconds that one compile or timing loop may take (600).")] = None,
    draft: Annotated[str | None, _decode(metavar="N", help="Speculative tokens from the model's MTP layer.")] = None,
    accepted: Annotated[
        str | None, _decode(metavar="X", help="The mean number of tokens that a step with drafts yields.")
    ] = None,
    input: Annotated[str | None, _serve(help="Each prompt's tokens (8192), or a range such as 819-1024.")] = None,
    output: Annotated[str | None, _serve(help="Each answer's tokens, or a range. The default is 820-1228.")] = None,
    concurrency: Annotated[str | None, _serve(metavar="N", help="Requests that are kept in flight (32).")] = None,
    rate: Annotated[
        str | None, _serve(metavar="X", help="Requests that arrive each second, in place of --concurrency.")
    ] = None,
    requests: Annotated[
        str | None, _serve(metavar="N", help="By default ten times --concurrency, or 500 for each replica with --rate.")
    ] = None,
    checkpoint: Annotated[bool, _train("--checkpoint", help="Recompute each layer in the backward pass.")] = False,
    checkpoint_policy: Annotated[
        str | None, _train(help="none, full, or selective to keep the results of the costliest ops.")
    ] = None,
    accumulate: Annotated[int | None, _train(help="Micro-batches for each optimizer step (1).")] = None,
    optimizer_state: Annotated[str | None, _train(help="bf16 (default), or fp32 with master weights.")] = None,
    freeze: Annotated[
        str | None,
        _train(
            metavar="STAGES",
            help="A robot model's frozen stages, as vision+language or none; language:12 is the first 12 layers. "
            "The default is the model's own recipe.",
        ),
    ] = None,
    pp: Annotated[
        str | None, _train(metavar="N", help="Pipeline stages (1), over which --accumulate's micro-batches flow.")
    ] = None,
    fsdp: Annotated[bool, _train("--fsdp", help="Split weights, gradients and state over --dp.")] = False,
) -> None:
    """Declares the options of a step, under the names that `simulate` gives them."""


def with_step_options(*names: str) -> Callable[[Command], Command]:
    """Adds the named options of a step to a command, or all of them. They arrive in its `**options`.

    `--help` lists the options in the order of `names`, so a command may also name one of its own to place it.
    """
    step = inspect.signature(_step).parameters

    def add_options(command: Command) -> Command:
        own = {name: p for name, p in inspect.signature(command).parameters.items() if p.kind != p.VAR_KEYWORD}
        merged = {name: own.get(name) or step[name] for name in (*(names or step), *own)}
        keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in merged.values()]
        command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in merged.items()}
        return command

    return add_options


def pairs(flag: str, items: list[str] | None, example: str) -> dict[str, str]:
    """Parses repeated `OP=VALUE` options."""
    found: dict[str, str] = {}
    for item in items or ():
        op, _, value = (part.strip() for part in item.partition("="))
        if not op or not value:
            raise LayersimError(f"{flag} {item!r} is not of the form {example}")
        if found.setdefault(op.lower(), value) != value:
            raise LayersimError(f"{flag} names {op} twice, as {found[op.lower()]} and {value}; give it once")
    return found


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def listed_lengths(text: str) -> list[str]:
    """`8,192` and `819-1,024` are one value each, and `512,1024` is two."""
    return listed(re.sub(r"[0-9,]+", lambda run: run[0] if may_be_list(run[0]) else run[0].replace(",", ""), text))


def listed_loads(text: str) -> list[str]:
    """Small values are usual here, so `8,128` is two. Only a group such as the one in `1,024` continues a number."""
    return listed(re.sub(r"(?<=[0-9]),(?=0[0-9]{2}(,|$))", "", text))


def listed_pairs(flag: str, items: list[str] | None, example: str) -> dict[str, list[str]]:
    """Parses repeated `OP=A,B` options. Naming an op again adds to its list."""
    found: dict[str, list[str]] = {}
    for item in items or ():
        for op, values in pairs(flag, [item], example).items():
            found.setdefault(op, []).extend(listed(values))
    return found


def counts(flag: str, text: str | None) -> list[int]:
    return [parse_count(part, flag) for part in listed(text)] if text is not None else []
