"""Holds training estimates against published runs on several GPUs: `python -m scripts.check_training`.

Estimates every run from the shipped data. Exits 1 if the median error is over its limit.
"""

import csv
import os
import statistics
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import layersim
from layersim.spec.request.parallelism import HIGH_THROUGHPUT

REFERENCE = Path(__file__).parents[1] / "tests" / "data" / "reference"
COUNTS = ("tp", "pp", "cp", "expert_ranks", "dp", "seqlens", "batch", "accumulate")
WORDS = ("gpu", "dtype", "checkpoint_policy", "optimizer_state", "routing")
LIMIT = 0.15
COLUMNS = (
    *("Framework", "Model", "GPUs", "dtype", "Layout", "Checkpointing"),
    *("Tokens/s for each GPU: real / estimated", "Error"),
)


class Run(NamedTuple):
    row: dict[str, str]
    result: layersim.Result

    @property
    def published(self) -> float:
        return float(self.row["tokens_per_s_per_gpu"])

    @property
    def error(self) -> float:
        return self.result.tokens_per_s_per_gpu / self.published - 1

    def cells(self) -> list[str]:
        result, options = self.result, self.result.training_options
        layout = result.parallelism.describe()
        return [
            *(self.row["framework"], result.model, f"{result.gpus} x {result.gpu.upper()}", result.dtype),
            *(layout.replace(f", {HIGH_THROUGHPUT}", ""), options.checkpoint_policy or "none"),
            *(f"{self.published:,.0f} / {result.tokens_per_s_per_gpu:,.0f}", f"{self.error:+.0%}"),
        ]


def estimate(row: dict[str, str], **changes: Any) -> Run:
    options: dict[str, Any] = {key: int(row[key]) if key in COUNTS else row[key] for key in COUNTS + WORDS if row[key]}
    model = REFERENCE / row["model"] if row["model"].endswith(".yaml") else row["model"]
    return Run(row, layersim.simulate(model, mode="train", fsdp=bool(row["fsdp"]), **options | changes))


def rows() -> list[dict[str, str]]:
    return list(csv.DictReader((REFERENCE / "public_trained.csv").read_text().splitlines()))


@cache
def runs() -> list[Run]:
    return list(map(estimate, rows()))


def median_error() -> float:
    return statistics.median(abs(run.error) for run in runs())


def main() -> int:
    os.environ["LAYERSIM_STORE"] = os.devnull
    for run in runs():
        print(" | ".join(run.cells()))
    print(f"Tokens a second for each GPU: median error {median_error():.1%}")
    return median_error() > LIMIT


if __name__ == "__main__":
    try:
        sys.exit(main())
    except layersim.LayersimError as error:
        sys.exit(str(error))
