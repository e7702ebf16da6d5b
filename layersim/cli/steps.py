"""Commands that run one thing: `run` and `verify`."""

from typing import Annotated

import typer

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, progress, stdout
from layersim.report.listings import print_verdicts
from layersim.report.terminal import print_result
from layersim.spec.result import plain


def run(
    model: o.Model,
    tp: o.Tp = None,
    ep: o.Ep = False,
    seqlens: o.Seqlens = "8192",
    batch: o.Batch = 1,
    mode: o.Mode = "prefill",
    chunk: o.Chunk = None,
    dtype: o.Dtype = None,
    inter_node_bandwidth: o.InterNode = None,
    preset: o.Preset = None,
    backend: o.Backends = None,
    gates: o.Gates = "init",
    routing: o.Routing = "random",
    seed: o.Seed = 0,
    what_if: o.WhatIf = None,
    gpu: o.Gpu = None,
    device: o.Device = None,
    layers: o.Layers = "period",
    timeout: o.Timeout = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="List each op's kernels.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="DIR", help="Write a labelled profiler trace.")] = None,
    json: o.Json = False,
) -> None:
    """Time one step, and say where the time goes."""
    with progress() as update:
        result = layersim.simulate(
            model,
            tp=tp,
            ep=ep,
            seqlens=seqlens,
            batch=batch,
            mode=mode,
            chunk=chunk,
            dtype=dtype,
            inter_node_bandwidth=inter_node_bandwidth,
            preset=preset,
            backends=o.pairs("--backend", backend, "gdn=fla"),
            gates=gates,
            routing=routing,
            seed=seed,
            what_if=o.pairs("--what-if", what_if, "gdn=2.5x"),
            gpu=gpu,
            device=device,
            layers=layers,
            timeout=timeout,
            trace=trace,
            progress=update,
        )
    if json:
        print_json(result.to_dict())
    else:
        print_result(result, stdout(), kernels)


def verify(
    model: Annotated[
        str | None,
        typer.Argument(help="Whose sizes to use: by default qwen35-122b at TP 4, or tiny on a CPU."),
    ] = None,
    tp: o.Tp = None,
    ep: o.Ep = False,
    op: Annotated[list[str] | None, typer.Option(help="Check every backend of this op. Repeatable.")] = None,
    backend: o.Backends = None,
    device: o.Device = None,
    timeout: o.Timeout = None,
    json: o.Json = False,
) -> None:
    """Check backends against their references. Exits 1 if one fails."""
    named = o.listed_pairs("--backend", backend, "gdn=fla,flashinfer")
    with progress() as update:
        verdicts = layersim.verify(
            model, tp=tp, ep=ep, ops=op or (), backends=named, device=device, timeout=timeout, progress=update
        )
    if json:
        print_json(plain(verdicts))
    else:
        print_verdicts(verdicts, stdout())
    if any(verdict.status == "failed" for verdict in verdicts):
        raise typer.Exit(1)
