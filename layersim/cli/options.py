"""The options that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from layersim.spec.errors import LayersimError
from layersim.spec.request.workload import parse_count

_WORK, _KERNELS, _WHERE, _TRAIN = "Model and workload", "Kernels and values", "Where it runs", "With --mode train"


def batch_count(text: str) -> int:
    return parse_count(text, "--batch")


Model = Annotated[str, Argument(help="A name from `layersim models`, a YAML file, a config.json or its folder.")]
Tp = Annotated[int | None, Option(help="Tensor-parallel ranks (1).", rich_help_panel=_WORK)]
TpList = Annotated[str | None, Option(help="Tensor-parallel ranks (1), or a list.", rich_help_panel=_WORK)]
Ep = Annotated[bool, Option("--ep", help="Spread whole experts over the ranks.", rich_help_panel=_WORK)]
Seqlens = Annotated[str | None, Option(help="As 8192 (default), 8k, 4x8192 or 28672+4096.", rich_help_panel=_WORK)]
Batch = Annotated[
    int, Option(parser=batch_count, metavar="N", help="Repeat the list of lengths.", rich_help_panel=_WORK)
]
Mode = Annotated[str, Option(help="prefill or train.", rich_help_panel=_WORK)]
Chunk = Annotated[str | None, Option(help="Tokens in each pass of a chunked prefill.", rich_help_panel=_WORK)]
Dtype = Annotated[
    str | None, Option(help="bf16, fp8, fp8-row or fp8-tensor. The default is the config's.", rich_help_panel=_WORK)
]
Views = Annotated[int | None, Option(help="A robot model's camera views.", rich_help_panel=_WORK)]
Steps = Annotated[int | None, Option(help="A robot model's denoising steps.", rich_help_panel=_WORK)]
Mixer = Annotated[
    str | None,
    Option(help="Replace the linear mixer: gdn, kda, comba, dplr, ssd or attention.", rich_help_panel=_WORK),
]
SsdChunk = Annotated[
    str | None,
    Option(help="Tokens in each chunk of the SSD scan. The default is the config's.", rich_help_panel=_KERNELS),
]
InterNode = Annotated[
    float | None, Option(help="GB/s for each GPU, needed when --tp times --dp is above 8.", rich_help_panel=_WORK)
]
Preset = Annotated[
    str | None,
    Option(
        help="vllm (default), sglang, vla, train (default in training), transformers, torch, fastest or a file.",
        rich_help_panel=_KERNELS,
    ),
]
Backends = Annotated[
    list[str] | None,
    Option(
        "--backend",
        metavar="OP=NAME",
        help="Repeatable. NAME may be package.module:function.",
        rich_help_panel=_KERNELS,
    ),
]
Gates = Annotated[str, Option(help="GDN decay: init, decaying, mixed or none.", rich_help_panel=_KERNELS)]
Routing = Annotated[str, Option(help="Experts' loads: random, balanced or skewed.", rich_help_panel=_KERNELS)]
Seed = Annotated[int, Option(help="For the random weights and tokens.", rich_help_panel=_KERNELS)]
WhatIf = Annotated[
    list[str] | None,
    Option(metavar="OP=GAIN", help="Assume an op is faster, as gdn=2.5x or moe=roofline.", rich_help_panel=_KERNELS),
]
HostUs = Annotated[
    str | None,
    Option(
        metavar="US",
        help="The engine's host time for each launch outside a CUDA graph; 0 if all runs in graphs.",
        rich_help_panel=_WHERE,
    ),
]
Gpu = Annotated[
    str | None,
    Option(help="Estimate for this card: h100, h200 or one you calibrated.", rich_help_panel=_WHERE),
]
Device = Annotated[str | None, Option(help="Really run on cuda or cpu.", rich_help_panel=_WHERE)]
Layers = Annotated[str | None, Option(help="Layers to build: period, all or a number.", rich_help_panel=_WHERE)]
Timeout = Annotated[
    float | None,
    Option(help="Seconds that one compile or timing loop may take (600).", rich_help_panel=_WHERE),
]
Checkpoint = Annotated[
    bool, Option("--checkpoint", help="Recompute each layer in the backward pass.", rich_help_panel=_TRAIN)
]
Accumulate = Annotated[int | None, Option(help="Micro-batches for each optimizer step (1).", rich_help_panel=_TRAIN)]
OptimizerState = Annotated[
    str | None, Option(help="bf16 (default), or fp32 with master weights.", rich_help_panel=_TRAIN)
]
Dp = Annotated[int | None, Option(help="Data-parallel replicas (1).", rich_help_panel=_TRAIN)]
Fsdp = Annotated[bool, Option("--fsdp", help="Split weights, gradients and state over them.", rich_help_panel=_TRAIN)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def pairs(flag: str, items: list[str] | None, example: str) -> dict[str, str]:
    """Repeated `OP=VALUE` options."""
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


def listed_pairs(flag: str, items: list[str] | None, example: str) -> dict[str, list[str]]:
    """Repeated `OP=A,B` options. Naming an op again adds to its list."""
    found: dict[str, list[str]] = {}
    for item in items or ():
        for op, values in pairs(flag, [item], example).items():
            found.setdefault(op, []).extend(listed(values))
    return found


def counts(flag: str, text: str | None) -> list[int]:
    return [parse_count(part, flag) for part in listed(text)] if text is not None else []


def _step(
    tp: Tp = None,
    ep: Ep = False,
    seqlens: Seqlens = None,
    batch: Batch = 1,
    mode: Mode = "prefill",
    chunk: Chunk = None,
    dtype: Dtype = None,
    mixer: Mixer = None,
    views: Views = None,
    steps: Steps = None,
    inter_node_bandwidth: InterNode = None,
    preset: Preset = None,
    ssd_chunk: SsdChunk = None,
    gates: Gates = "init",
    routing: Routing = "random",
    seed: Seed = 0,
    host_us: HostUs = None,
    gpu: Gpu = None,
    device: Device = None,
    layers: Layers = None,
    timeout: Timeout = None,
    checkpoint: Checkpoint = False,
    accumulate: Accumulate = None,
    optimizer_state: OptimizerState = None,
    dp: Dp = None,
    fsdp: Fsdp = False,
) -> None:
    """The options that describe a step, named as `simulate` names them."""


def with_step_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the step's options that it does not declare itself, which arrive in its `**step`."""
    own = {name: p for name, p in inspect.signature(command).parameters.items() if p.kind != p.VAR_KEYWORD}
    merged = {"model": own["model"], **inspect.signature(_step).parameters, **own}
    command.__signature__ = inspect.Signature(list(merged.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in merged.items()}
    return command
