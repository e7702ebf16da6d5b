"""Holds layersim against whole-model runs: `python scripts/check_reference.py [--estimate]`.

Measures the rows for the local card, or with --estimate estimates the rows for every card. Prefill is held against
vLLM, and exits 1 if the median error is over 4% or the worst over 10%; with `--dtype fp8-row`, if any is over 8%.
`--mode train` is held against transformers, and exits 1 if a time is off by over 8%, a peak of memory by over 10% or
flash_qla's speedup by over 0.02.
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
from typing import Any

import layersim
from layersim.measure.workers.worker import quiet
from layersim.step.target import local_gpu

RUNS = Path(__file__).parent.parent / "tests" / "data" / "reference" / "runs.csv"
LIMITS = {"bf16": (0.04, 0.10), "fp8-row": (0.08, 0.08)}
"""On the median and the worst error of a prefill."""
TRAINING_LIMIT, MEMORY_LIMIT, SPEEDUP_LIMIT = 0.08, 0.10, 0.02
PAIRS = {"prefill": ("vllm", "flashinfer"), "train": ("fla", "flash_qla")}
"""The gdn backends whose speedup is compared, the slower first."""


def reference_rows(gpu: str | None = None, mode: str = "prefill", dtype: str = "bf16") -> list[dict[str, str]]:
    rows = csv.DictReader(RUNS.read_text().splitlines())
    return [row for row in rows if (row["mode"], row["dtype"]) == (mode, dtype) and gpu in (None, row["gpu"])]


def replay(row: dict[str, str], estimate: bool) -> layersim.Result:
    return layersim.simulate(
        row["model"],
        mode=row["mode"],
        tp=int(row["tp"]),
        dtype=row["dtype"],
        seqlens=row["seqlens"],
        chunk=row["chunk"] or None,
        preset=row["preset"],
        backends={"gdn": row["gdn"]},
        gpu=row["gpu"] if estimate else None,
    )


def speedup_pairs(rows: list[dict[str, str]], ours_ms: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    """The runs, their speedup and ours, for the rows that differ in nothing but the gdn backend."""
    for slow, fast in product(rows, rows):
        alike = all(slow[name] == fast[name] for name in ("gpu", "model", "tp", "seqlens", "chunk"))
        if alike and (slow["gdn"], fast["gdn"]) == PAIRS[slow["mode"]]:
            theirs = float(slow["compute_ms"]) / float(fast["compute_ms"])
            ours = ours_ms[slow["run"]] / ours_ms[fast["run"]]
            yield f"run {slow['run']} over {fast['run']}", theirs, ours


def speedups(rows: list[dict[str, str]], ours_ms: dict[str, float]) -> Iterator[str]:
    for pair, theirs, ours in speedup_pairs(rows, ours_ms):
        yield f"{pair}: {stack(rows)} {theirs:.3f}x, layersim {ours:.3f}x ({ours - theirs:+.3f})"


def stack(rows: list[dict[str, str]]) -> str:
    return "transformers" if rows[0]["mode"] == "train" else "vLLM"


def training_misses(rows: list[dict[str, str]], results: dict[str, dict[str, Any]]) -> Iterator[str]:
    for row in rows:
        found = results[row["run"]]
        if abs(found["compute_ms"] / float(row["compute_ms"]) - 1) > TRAINING_LIMIT:
            yield f"the time of run {row['run']}"
        if abs(found["memory_gib"]["peak"] / float(row["peak_gib"]) - 1) > MEMORY_LIMIT:
            yield f"the memory of run {row['run']}"
    pairs = speedup_pairs(rows, {run: result["compute_ms"] for run, result in results.items()})
    yield from (f"the speedup of {pair}" for pair, theirs, ours in pairs if abs(ours - theirs) > SPEEDUP_LIMIT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--mode", choices=PAIRS, default="prefill")
    parser.add_argument("--dtype", choices=LIMITS, default="bf16")
    parser.add_argument("--save", type=Path, help="write each run's result to this JSON file")
    args = parser.parse_args()
    card = None if args.estimate else local_gpu(quiet)
    rows = reference_rows(card.key if card else None, args.mode, args.dtype) if card or args.estimate else []
    if not rows:
        parser.error(f"no {args.dtype} {args.mode} reference run is from a card that is here; use --estimate")
    if args.estimate:
        # Measuring these very rows adds them to the user's store; the check is of the shipped data.
        os.environ["LAYERSIM_STORE"] = os.devnull
    errors: dict[str, list[float]] = {}
    results = {}
    print(f"run gpu  model       tp gdn        seqlens chunk   {stack(rows)} ms  layersim ms   error")
    for row in rows:
        result = replay(row, args.estimate)
        error = result.compute_ms / float(row["compute_ms"]) - 1
        errors.setdefault(row["gpu"], []).append(abs(error))
        results[row["run"]] = result.to_dict()
        line = "{run:>3} {gpu} {model:<11} {tp:>2} {gdn:<10} {seqlens:<7} {chunk:>5} {compute_ms:>9}".format(**row)
        memory = f"   {result.memory_gib.peak:.1f} GiB against {row['peak_gib']}" if result.training else ""
        print(f"{line} {result.compute_ms:12.2f} {error:+7.1%}{memory}", flush=True)
        if args.save:
            args.save.write_text(json.dumps(results))
    for line in speedups(rows, {run: result["compute_ms"] for run, result in results.items()}):
        print(line)
    for gpu, each in errors.items():
        print(f"{gpu}: median error {statistics.median(each):.1%}, worst {max(each):.1%}, {len(each)} runs")
    if args.mode == "train":
        misses = list(training_misses(rows, results))
        print(f"outside the limits: {', '.join(misses) or 'nothing'}")
        return bool(misses)
    median_limit, worst_limit = LIMITS[args.dtype]
    return any(statistics.median(each) > median_limit or max(each) > worst_limit for each in errors.values())


if __name__ == "__main__":
    try:
        sys.exit(main())
    except layersim.LayersimError as error:
        sys.exit(str(error))
