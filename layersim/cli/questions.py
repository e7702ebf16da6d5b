"""Commands that set backends against each other: `compare` and `tune`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

import layersim
from layersim.cli import options as o
from layersim.cli.output import print_json, progress, stdout
from layersim.report.comparison import print_comparison, print_tuning
from layersim.spec.catalog import load_model


def compare(
    model: o.Model,
    tp: o.TpList = None,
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
    rounds: Annotated[int, Option(help="How often each variant is measured.")] = 3,
    json: o.Json = False,
) -> None:
    """Set a kernel's speedup beside the model's.

    Give a list, as in --backend gdn=fla,flashinfer, for --backend, --tp, --dtype, --preset, --gates, --routing or
    --what-if. The first variant is the baseline.
    """
    with progress() as update:
        comparison = layersim.compare(
            model,
            tp=o.counts("--tp", tp) or None,
            ep=ep,
            seqlens=seqlens,
            batch=batch,
            mode=mode,
            chunk=chunk,
            dtype=dtype and o.listed(dtype),
            inter_node_bandwidth=inter_node_bandwidth,
            preset=preset and o.listed(preset),
            backends=o.listed_pairs("--backend", backend, "gdn=fla,flashinfer"),
            gates=o.listed(gates),
            routing=o.listed(routing),
            seed=seed,
            what_if=o.listed_pairs("--what-if", what_if, "gdn=2.5x"),
            gpu=gpu,
            device=device,
            layers=layers,
            timeout=timeout,
            rounds=rounds,
            progress=update,
        )
    if json:
        print_json(comparison.to_dict())
    else:
        print_comparison(comparison, stdout())


def tune(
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
    gpu: o.Gpu = None,
    device: o.Device = None,
    layers: o.Layers = "period",
    timeout: o.Timeout = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="By default a new file, MODEL-tpN-fastest.yaml.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Find the fastest backend for each op, and write them as a preset file."""
    with progress() as update:
        tuning = layersim.tune(
            model,
            output=output or _unused_name(f"{load_model(model).name}-tp{tp or 1}-fastest"),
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
            gpu=gpu,
            device=device,
            layers=layers,
            timeout=timeout,
            progress=update,
        )
    if json:
        print_json(tuning.to_dict())
    else:
        print_tuning(tuning, stdout())


def _unused_name(stem: str) -> Path:
    """A preset that the user has edited is not overwritten unasked."""
    stem = re.sub(r"[^\w.-]+", "-", stem).lstrip(".-")
    path, number = Path(f"{stem}.yaml"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}.yaml")
    return path
