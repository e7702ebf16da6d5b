"""Holds estimates against measurements that calibration never saw: `python scripts/check_held_out.py`.

With --measure, first measures the points on the local GPU and saves them in tests/data/held_out/. Exits 1 if the
median error is over 4% or the 90th percentile over 10%.
"""

import argparse
import json
import os
import statistics
import sys
from itertools import product
from pathlib import Path
from typing import Any

import layersim
from layersim.estimate import store
from layersim.estimate.estimator import Estimator
from layersim.estimate.records import MeasuredStep
from layersim.spec.calls import Call
from layersim.spec.io.folders import write_whole
from layersim.spec.models.catalog import model_names
from layersim.spec.models.precision import FOUR_BIT
from layersim.spec.request.values import Values
from tests.hf_configs import imported

DATA = Path(__file__).parent.parent / "tests" / "data"
MEDIAN_LIMIT, P90_LIMIT = 0.04, 0.10
RAGGED = "9000+2500+700+33"
POINTS: list[dict[str, Any]] = [
    {"model": "qwen35-122b", "tp": 4, "seqlens": RAGGED},
    {"model": "qwen35-122b", "tp": 4, "seqlens": "20000", "chunk": 6000},
    {"model": "qwen35-122b", "tp": 4, "seqlens": "12000", "backends": {"gdn": "flash_qla"}, "gates": "mixed"},
    {"model": "qwen35-122b", "tp": 4, "seqlens": "3x1000", "routing": "skewed"},
    {"model": "qwen35-122b", "tp": 4, "seqlens": "8192", "ep": True},
    {"model": "qwen35-0.8b", "tp": 1, "seqlens": RAGGED},
    {"model": "qwen35-0.8b", "tp": 1, "seqlens": "50000", "backends": {"gdn": "fla"}},
    {"model": "qwen35-0.8b", "tp": 1, "seqlens": "6x3000", "backends": {"gdn": "flash_qla", "attention": "flash_attn"}},
    {"model": "qwen35-4b", "tp": 1, "seqlens": RAGGED},
    {"model": "qwen35-4b", "tp": 1, "seqlens": "1500", "backends": {"norm": "liger", "swiglu": "vllm"}},
    {"model": "qwen35-35b", "tp": 4, "seqlens": "24x700"},
    {"model": "qwen35-35b", "tp": 4, "seqlens": "300"},
    {"model": "qwen35-397b", "tp": 8, "seqlens": "15000+5000"},
    {"model": "qwen35-27b", "tp": 2, "seqlens": RAGGED},
    {"model": "qwen35-27b", "tp": 2, "seqlens": "5000"},
    {"model": "qwen35-9b", "tp": 4, "seqlens": "5x5000", "chunk": 8192},
    {"model": "Qwen3-Next-80B-A3B.json", "tp": 2, "seqlens": "8192"},
    {"model": "Qwen3-Next-80B-A3B.json", "tp": 2, "seqlens": RAGGED},
    {"model": "Qwen3-8B.json", "tp": 1, "seqlens": "8192"},
    {"model": "Qwen3-8B.json", "tp": 1, "seqlens": "4x600"},
]


def simulate(point: dict[str, Any], gpu: str | None = None) -> layersim.Result:
    options = dict(point)
    name = options.pop("model")
    return layersim.simulate(imported(Path(name).stem) if name.endswith(".json") else name, gpu=gpu, **options)


def measure() -> None:
    entries = []
    for point in POINTS:
        try:
            result = simulate(point | {"device": "cuda", "preset": "vllm"})
        except layersim.LayersimError as error:
            print("failed:", point, error)
            continue
        ops_ms = {op: round(sum(r.ms for r in result.ops if r.op == op), 3) for op in (r.op for r in result.ops)}
        found = {"compute_ms": round(result.compute_ms, 3), "clock_mhz": round(result.load.clock_mhz or 0)}
        entries.append({"point": point, **found, "activations_gib": result.memory_gib.activations, "ops_ms": ops_ms})
        text = "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
        write_whole(DATA / "held_out" / f"{result.gpu}.json", text.encode())


def off_grid(path: Path) -> list[tuple[dict[str, Any], layersim.Result]]:
    """Each saved measurement with its estimate."""
    return [(entry, simulate(entry["point"], path.stem)) for entry in json.loads(path.read_text())]


def is_inside_range(entry: dict[str, Any], result: layersim.Result) -> bool:
    low, high = result.compute_range_ms or (0, 0)
    return bool(low <= entry["compute_ms"] <= high)


def report(path: Path) -> bool:
    errors, inside = [], 0
    print(f"{path.stem}: measured ms, estimated ms, error, point")
    for entry, result in off_grid(path):
        error = result.compute_ms / entry["compute_ms"] - 1
        errors.append(abs(error))
        inside += is_inside_range(entry, result)
        print(f"{entry['compute_ms']:9.2f} {result.compute_ms:9.2f} {error:+6.1%}", *entry["point"].values())
    return summarise(f"{path.stem}, off the grid ({inside} inside their range)", errors)


def left_out_errors(gpu: str) -> dict[str, list[float]]:
    """Estimates each Qwen3.5 size's calibration points from a store without that size."""
    contents, errors = store.read(gpu), dict[str, list[float]](bf16=[], FP8=[], training=[])
    assert contents.card
    for model, mode in product((name for name in model_names() if name.startswith("qwen35")), ("prefill", "train")):
        unseen = [p for p in contents.points if p.subject.startswith(f"{model},") and p.mode == mode]
        others = [p for p in contents.points if not p.subject.startswith((f"{model},", f"{model}+"))]
        estimator = Estimator(contents.card, others, mode)
        for point in filter(_is_plain, unseen):
            bf16 = all(sample.series.dtype == "bf16" for sample in point.samples if sample.calls)
            errors["training" if mode == "train" else "bf16" if bf16 else "FP8"].append(_error(estimator, point))
    return errors


def _is_plain(point: MeasuredStep) -> bool:
    """Too few sizes have samples of 4-bit weights and of context parallelism for one of them to be left out."""
    return not any(each.series.dtype in FOUR_BIT or each.series.op == "state_carry" for each in point.samples)


def _error(estimator: Estimator, point: MeasuredStep) -> float:
    """At the pace at which the point was measured, since a step that waited for its host ran cooler."""
    own = [sample for sample in point.samples if sample.calls]
    calls = [Call("", s.series.op, s.shape, s.series.phase) for s in own for _ in range(s.calls)]
    choice = {("", s.series.op): s.series.backend for s in own}
    step = estimator.step(calls, choice, Values(), period_ms=lambda busy_ms, kernels: point.wall_ms)
    return abs(sum(call.ms for call in step.calls) / sum(s.ms * s.calls for s in own) - 1)


def report_models_left_out(gpu: str) -> bool:
    errors = left_out_errors(gpu)
    for kind, each in errors.items():
        summarise(f"{gpu}, each size left out in turn, {kind} alone", each)
    return summarise(f"{gpu}, each size left out in turn, prefill", [*errors["bf16"], *errors["FP8"]])


def median_and_p90(errors: list[float]) -> tuple[float, float]:
    return statistics.median(errors), statistics.quantiles(errors, n=10, method="inclusive")[-1]


def summarise(subject: str, errors: list[float]) -> bool:
    median, p90 = median_and_p90(errors)
    print(f"{subject}: median {median:.1%}, 90th percentile {p90:.1%}, worst {max(errors):.1%}, {len(errors)} points")
    return median <= MEDIAN_LIMIT and p90 <= P90_LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        measure()
    # Measuring adds to the user's store, and the points must stay unseen.
    os.environ["LAYERSIM_STORE"] = os.devnull
    passed = [report(path) for path in sorted((DATA / "held_out").glob("*.json"))]
    return not (passed and all([*passed, *map(report_models_left_out, store.card_keys())]))


if __name__ == "__main__":
    sys.exit(main())
