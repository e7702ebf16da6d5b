"""Holds a `gdn-forward` sweep against the H200 table that FlashQLA publishes.

    layersim sweep gdn-forward --out DIR
    python scripts/check_flashqla_table.py DIR/results.json

Exits 1 unless the sweep was measured on an H200, has all of flash_qla's points, and is within 15% in the median.
"""

import argparse
import csv
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from layersim.spec.request.workload import parse_seqlens
from layersim.spec.scenarios.settings import lengths_of

TABLE = Path(__file__).parents[1] / "tests" / "data" / "reference" / "flashqla_h200.csv"
BACKENDS = ("flash_qla", "flashinfer", "fla")
TOLERANCE = 0.15

Key = tuple[str, int, int, tuple[int, ...]]
"""The backend, the key and value heads, and the lengths."""


def published() -> dict[Key, float]:
    return {
        (name, int(row["key_heads"]), int(row["value_heads"]), parse_seqlens(row["seqlens"])): float(row[f"{name}_ms"])
        for row in csv.DictReader(TABLE.read_text().splitlines())
        for name in BACKENDS
    }


def ratios(sweep: dict[str, Any]) -> dict[Key, float]:
    """Our time over the published one, for each point that both have."""
    table, found = published(), {}
    for row in sweep["rows"]:
        settings = row["settings"]
        key = row["backend"], settings.get("dims.key_heads"), settings.get("dims.value_heads"), lengths_of(settings)
        if row["ms"] and key in table and settings.get("pass", "forward") == "forward":
            found[key] = row["ms"] / table[key]
    return found


def table_of(found: dict[Key, float]) -> str:
    heads = list(dict.fromkeys(key[1:3] for key in published()))
    lines = [f"| Key/value heads | {' | '.join(BACKENDS)} |", "|---" * (1 + len(BACKENDS)) + "|"]
    for title, chosen in [*((f"{pair[0]}/{pair[1]}", [pair]) for pair in heads), ("all", heads)]:
        columns = ([r for key, r in found.items() if key[0] == name and key[1:3] in chosen] for name in BACKENDS)
        cells = (f"{statistics.median(r):.2f} ({min(r):.2f} to {max(r):.2f})" if r else "-" for r in columns)
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a sweep's results.json")
    path = parser.parse_args(arguments).results
    try:
        sweep = json.loads(path.read_bytes())
        found = ratios(sweep)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{path} is not a sweep's results.json: {error}")
    print(f"Our time over the published one: median (least to most)\n\n{table_of(found)}\n")
    misses = [abs(ratio - 1) for key, ratio in found.items() if key[0] == "flash_qla"]
    expected = len(published()) // len(BACKENDS)
    problems = []
    if misses:
        print(f"flash_qla differs by {statistics.median(misses):.1%} in the median of {len(misses)} points")
        problems += [f"that is more than {TOLERANCE:.0%}"] * (statistics.median(misses) > TOLERANCE)
    if len(misses) < expected:
        problems.append(f"{expected - len(misses)} of flash_qla's {expected} points have no time")
    if (sweep["source"], sweep["gpus"]) != ("measured", ["h200"]):
        problems.append("the table is of an H200, and these times were not measured on one")
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
