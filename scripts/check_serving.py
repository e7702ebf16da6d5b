"""Holds decode and serving against real runs: `python -m scripts.check_serving [--measure]`.

Estimates every run from the shipped data. With --measure, measures the decode steps on the local GPU instead.
Exits 1 if a median error is over its limit.
"""

import argparse
import csv
import os
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import layersim
from layersim.spec.engines import ENGINES
from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism, shard

REFERENCE = Path(__file__).parents[1] / "tests" / "data" / "reference"
OPTIONS = (
    *("gpu", "dtype", "kv_dtype", "host_us", "draft", "seqlens", "batch"),
    *("input", "output", "concurrency", "requests"),
)

Run = tuple[dict[str, str], layersim.Result]
"""A reference run and layersim's result for it."""


@dataclass(frozen=True)
class Check:
    subject: str
    runs: list[Run]
    column: str
    limit: float | None
    """The limit for the median error."""

    @property
    def errors(self) -> list[float]:
        return [abs(figure(result, self.column) / float(row[self.column]) - 1) for row, result in self.runs]

    @property
    def passes(self) -> bool:
        return self.limit is None or statistics.median(self.errors) <= self.limit


def figure(result: layersim.Result, column: str) -> float:
    return float(getattr(result.serving or result, "step_ms" if column == "wall_ms" else column))


@cache
def runs(name: str, measure: bool = False) -> list[Run]:
    """Our own runs were of one rank's slice as a model of its own. The public ones ran on all their GPUs."""
    found = []
    for row in csv.DictReader((REFERENCE / f"{name}.csv").read_text().splitlines()):
        options: dict[str, Any] = {key: row[key] for key in OPTIONS if row.get(key)}
        options |= {"mode": "decode" if name == "decode" else "serve"} | (
            {"gpu": None, "device": "cuda"} if measure else {}
        )
        config, tp = load_model(row["model"]), int(row["tp"])
        if name != "public_served":
            config, tp = shard(config, Parallelism(tp)).config, 1
        found.append((row, layersim.simulate(config, tp=tp, **options)))
    return found


@cache
def sglang_runs(prefill_graphs: bool) -> list[Run]:
    """The published servers ran their prompts without CUDA graphs, which later versions of SGLang use by default."""
    engine = ENGINES["sglang"] if prefill_graphs else replace(ENGINES["sglang"], graph_tokens=1)
    found = []
    with patch.dict(ENGINES, sglang=engine):
        for row in csv.DictReader((REFERENCE / "public_sglang.csv").read_text().splitlines()):
            options: dict[str, Any] = {key: row[key] for key in (*OPTIONS, "chunk") if row.get(key)}
            options |= {"mode": "serve", "preset": "sglang", "tp": int(row["tp"]), "ep": row["ep"] == "1"}
            found.append((row, layersim.simulate(row["model"], **options)))
    return found


def sglang_checks() -> Iterator[Check]:
    as_run = sglang_runs(prefill_graphs=False)
    yield Check(
        "TPOT of published SGLang servers, with prefills outside CUDA graphs as they ran", as_run, "tpot_ms", 0.15
    )
    yield Check("TTFT of those servers", as_run, "ttft_ms", None)
    yield Check(
        "TPOT of those servers with `--preset sglang` as it is", sglang_runs(prefill_graphs=True), "tpot_ms", None
    )


def sglang_table() -> tuple[list[str], list[list[str]]]:
    """The columns and rows of the figure in docs/reference/public-serving.md."""
    tpot, ttft, with_graphs = sglang_checks()

    def error(run: Run) -> str:
        return f"{figure(run[1], 'tpot_ms') / float(run[0]['tpot_ms']) - 1:+.0%}"

    rows = [
        [
            f"{row['model']}, {row['dtype']}{', FP8 KV cache' * bool(row['kv_dtype'])}{', EP' * result.ep}",
            *(row["gpu"].upper(), f"{row['input']} / {row['output']}", row["concurrency"]),
            f"{float(row['ttft_ms']):,.0f} / {figure(result, 'ttft_ms'):,.0f}",
            f"{float(row['tpot_ms']):.1f} / {figure(result, 'tpot_ms'):.1f}",
            *(error((row, result)), error(graphed)),
        ]
        for (row, result), graphed in zip(tpot.runs, with_graphs.runs, strict=True)
    ]
    of_ttft, *of_tpot = (f"{statistics.median(check.errors):.0%}" for check in (ttft, tpot, with_graphs))
    columns = ["Model", "Card", "Input / output", "Users", "TTFT ms: real / estimated", "TPOT ms: real / estimated"]
    return [*columns, "TPOT error", "With graphs"], [*rows, ["Median error", "", "", "", of_ttft, "", *of_tpot]]


def decode_checks(measure: bool = False) -> Iterator[Check]:
    steps = runs("decode", measure)
    yield Check("GPU time of a decode step", [run for run in steps if not run[0]["draft"]], "compute_ms", 0.03)
    yield Check("GPU time of a decode step with drafts", [run for run in steps if run[0]["draft"]], "compute_ms", 0.08)
    yield Check("Step time in decode, given the host's speed", steps, "wall_ms", None)


def serving_checks() -> Iterator[Check]:
    own, public = runs("served"), runs("public_served")
    yield Check("TPOT of one rank, given the host's speed", own, "tpot_ms", 0.08)
    yield Check("Throughput of those runs", own, "output_tokens_per_s", 0.08)
    yield Check("TTFT of those runs", own, "ttft_ms", 0.15)
    yield Check("TPOT of published servers on 1 to 8 GPUs", public, "tpot_ms", 0.10)
    yield Check("TTFT of those servers", public, "ttft_ms", 0.25)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    measure = parser.parse_args().measure
    if not measure:
        os.environ["LAYERSIM_STORE"] = os.devnull
    checks = [*decode_checks(measure), *(() if measure else (*serving_checks(), *sglang_checks()))]
    for check in checks:
        errors = check.errors
        print(f"{check.subject}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    return not all(check.passes for check in checks)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except layersim.LayersimError as error:
        sys.exit(str(error))
