"""Holds layersim against whole-model vLLM runs: `python scripts/check_reference.py [--estimate]`.

Measures the rows for the local card, or with --estimate estimates the rows for every card. Exits 1 if the median
error is over 4% or the worst over 10%.
"""

import argparse
import csv
import json
import os
import statistics
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import layersim
from layersim.measure.worker import quiet
from layersim.studies.target import local_gpu

RUNS = Path(__file__).parent.parent / "tests" / "data" / "reference" / "runs.csv"
MEDIAN_LIMIT, WORST_LIMIT = 0.04, 0.10


def reference_rows(gpu: str | None = None) -> list[dict[str, str]]:
    rows = csv.DictReader(RUNS.read_text().splitlines())
    return [row for row in rows if (row["mode"], row["dtype"]) == ("prefill", "bf16") and gpu in (None, row["gpu"])]


def replay(row: dict[str, str], estimate: bool) -> layersim.Result:
    return layersim.simulate(
        row["model"],
        tp=int(row["tp"]),
        seqlens=row["seqlens"],
        chunk=row["chunk"] or None,
        preset=row["preset"],
        backends={"gdn": row["gdn"]},
        gpu=row["gpu"] if estimate else None,
    )


def speedups(rows: list[dict[str, str]], ours_ms: dict[str, float]) -> Iterator[str]:
    """Of gdn=flashinfer over gdn=vllm, for the rows that differ in nothing else."""
    for slow, fast in product(rows, rows):
        alike = all(slow[name] == fast[name] for name in ("gpu", "model", "tp", "seqlens", "chunk"))
        if alike and (slow["gdn"], fast["gdn"]) == ("vllm", "flashinfer"):
            theirs = float(slow["compute_ms"]) / float(fast["compute_ms"])
            ours = ours_ms[slow["run"]] / ours_ms[fast["run"]]
            pair = f"run {slow['run']} over {fast['run']}"
            yield f"{pair}: vLLM {theirs:.3f}x, layersim {ours:.3f}x ({ours - theirs:+.3f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--save", type=Path, help="write each run's result to this JSON file")
    args = parser.parse_args()
    card = None if args.estimate else local_gpu(quiet)
    rows = reference_rows(card.key) if card else reference_rows() if args.estimate else []
    if not rows:
        parser.error("the reference runs are from an H100 and an H200, and neither is here; use --estimate")
    if args.estimate:
        # Measuring these very rows adds them to the user's store; the check is of the shipped data.
        os.environ["LAYERSIM_STORE"] = os.devnull
    errors: dict[str, list[float]] = {}
    results = {}
    print("run gpu  model       tp gdn        seqlens chunk   vLLM ms  layersim ms   error")
    for row in rows:
        result = replay(row, args.estimate)
        error = result.compute_ms / float(row["compute_ms"]) - 1
        errors.setdefault(row["gpu"], []).append(abs(error))
        results[row["run"]] = result.to_dict()
        line = "{run:>3} {gpu} {model:<11} {tp:>2} {gdn:<10} {seqlens:<7} {chunk:>5} {compute_ms:>9}".format(**row)
        print(f"{line} {result.compute_ms:12.2f} {error:+7.1%}", flush=True)
        if args.save:
            args.save.write_text(json.dumps(results))
    for line in speedups(rows, {run: result["compute_ms"] for run, result in results.items()}):
        print(line)
    for gpu, each in errors.items():
        print(f"{gpu}: median error {statistics.median(each):.1%}, worst {max(each):.1%}, {len(each)} runs")
    return any(statistics.median(each) > MEDIAN_LIMIT or max(each) > WORST_LIMIT for each in errors.values())


if __name__ == "__main__":
    sys.exit(main())
