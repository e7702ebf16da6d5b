"""Holds the estimates of further families and layouts against real steps: `python -m scripts.check_families`.

The families are held against vLLM, and the layouts against layersim's own measurements. Exits 1 if a limit is missed.
"""

import csv
import os
import statistics
import sys
from functools import cache
from pathlib import Path
from typing import Any

import layersim
from layersim.spec.models.catalog import load_model
from layersim.spec.request.parallelism import Parallelism, shard
from scripts.check_serving import Check, Run

DATA = Path(__file__).parents[1] / "tests" / "data"
OPTIONS = ("gpu", "mode", "dtype", "seqlens", "batch", "host_us", "dp", "expert_ranks", "cp")
MEDIAN_LIMIT, NINETIETH_LIMIT, LAYOUT_LIMIT = 0.05, 0.12, 0.06


def options_of(row: dict[str, str]) -> dict[str, Any]:
    return {key: row[key] for key in OPTIONS if row.get(key)}


@cache
def runs(file: str) -> list[Run]:
    """A run with `tp` was of one rank's slice as a model of its own, and one with `layers` was cut short."""
    found = []
    for row in csv.DictReader((DATA / file).read_text().splitlines()):
        config = shard(load_model(row["model"]), Parallelism(int(row.get("tp", 1)))).config
        config = config.model_copy(update={"layers": int(row["layers"])}) if row.get("layers") else config
        found.append((row, layersim.simulate(config, **options_of(row))))
    return found


def families() -> Check:
    subject = "GPU time of prefill and decode steps of DeepSeek-V3, Kimi-Linear and gpt-oss"
    return Check(subject, runs("reference/families.csv"), "compute_ms", MEDIAN_LIMIT)


def layouts() -> Check:
    return Check("GPU time of one rank in further layouts", runs("held_out/layouts.csv"), "compute_ms", LAYOUT_LIMIT)


def ninetieth_percentile(check: Check) -> float:
    return statistics.quantiles(check.errors, n=10, method="inclusive")[-1]


def main() -> int:
    os.environ["LAYERSIM_STORE"] = os.devnull
    for check in (families(), layouts()):
        for row, result in check.runs:
            step = " ".join(f"{key}={value}" for key, value in options_of(row).items())
            print(f"{row['model']} {step}: {result.compute_ms / float(row['compute_ms']) - 1:+.1%}")
        print(f"{check.subject}: median error {statistics.median(check.errors):.1%}, worst {max(check.errors):.1%}")
    near = families().passes and ninetieth_percentile(families()) <= NINETIETH_LIMIT
    return not (near and max(layouts().errors) <= LAYOUT_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
