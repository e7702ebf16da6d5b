"""Writes the tables of figures and the sample outputs in the docs: `python -m scripts.write_figures`. Needs no GPU.

A page marks each one by `<!-- figure NAME -->` and `<!-- end -->`. NAME is a function in `COMPUTED`, which works from
the code and the shipped store, or a table of measurements in docs/figures/NAME.json. `<!-- output N ARGUMENTS -->`
stands for the first N lines that `layersim ARGUMENTS` prints.
"""

import argparse
import csv
import inspect
import json
import os
import re
import statistics
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from typer.testing import CliRunner

import layersim
from layersim.backends import backends_for
from layersim.cli import app
from layersim.estimate import store
from layersim.ops import OPS
from layersim.spec.cards import CARDS, GIB
from layersim.spec.engines import ENGINES, MIB, Engine
from layersim.spec.models.catalog import load_model, model_names
from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.values import GATES
from scripts import check_families, check_held_out, check_reference, check_serving, check_training

ROOT = Path(__file__).parents[1]
FIGURES, DATA = ROOT / "docs" / "figures", ROOT / "tests" / "data"
BLOCK = re.compile(r"(<!-- (figure|output) ([^\n]+?) -->\n).*?(<!-- end -->)", re.DOTALL)
SLOW = ("left-out", "flashqla", "public-sglang")
"""These take a minute together, so the test of the docs leaves them as they are."""

Run = tuple[dict[str, str], layersim.Result]
"""A reference run and its estimate."""


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items)


def read_csv(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def measured(name: str) -> str:
    saved = json.loads((FIGURES / f"{name}.json").read_bytes())
    commands = " and ".join(f"`{command}`" for command in saved["command"].split("; "))
    version = saved["versions"].get("layersim")
    tool = f" with layersim {version}" if version else ""
    origin = f"Measured on the {saved['card']}{tool}."
    return f"{table(saved['columns'], saved['rows'])}\n\n{origin} To repeat it, run {commands}."


def output(request: str) -> str:
    count, *arguments = request.split()
    printed = CliRunner().invoke(app, arguments, catch_exceptions=False)
    if printed.exit_code:
        raise ValueError(f"`layersim {' '.join(arguments)}` failed: {printed.output}")
    lines = [line.rstrip() for line in printed.stdout.splitlines()]
    shown = lines[: int(count)] + ["..."] * (len(lines) > int(count))
    return "\n".join(["```", f"$ layersim {' '.join(arguments)}", *shown, "```"])


@cache
def served_runs(mode: str) -> list[Run]:
    """Each of these ran one rank's slice as a model of its own, without communication."""
    runs = []
    for row in read_csv(DATA / "reference" / "steps.csv"):
        if row["mode"] == mode:
            config = shard(load_model(row["model"]), Parallelism(int(row["tp"]))).config
            config = config.model_copy(update={"layers": int(row["layers"])}) if row["layers"] else config
            options: dict[str, Any] = {name: row[name] for name in ("gpu", "mode", "preset", "dtype", "seqlens")}
            options["kv_dtype"] = row["kv_dtype"] or None
            runs.append((row, layersim.simulate(config, **options, host_us=float(row["host_us"]))))
    return runs


@cache
def whole_runs(gpu: str, mode: str = "prefill", dtype: str = "bf16") -> list[Run]:
    return [(row, check_reference.replay(row, True)) for row in check_reference.reference_rows(gpu, mode, dtype)]


def accuracy() -> str:
    def summary(subject: str, runs: list[Run], column: str) -> list[object]:
        errors = []
        for row, result in runs:
            ours = {"compute_ms": result.compute_ms, "wall_ms": result.step_ms, "peak_gib": result.memory_gib.peak}
            errors.append(abs(ours[column] / float(row[column]) - 1))
        return [subject, runs[0][0]["gpu"].upper(), len(runs), f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"]

    def checked(check: check_serving.Check) -> list[object]:
        cards, errors = " and ".join(sorted({row["gpu"].upper() for row, _ in check.runs})), check.errors
        return [check.subject, cards, len(errors), f"{statistics.median(errors):.1%}", f"{max(errors):.1%}"]

    training = whole_runs("h200", "train") + served_runs("train")
    rows = [
        summary("GPU time of a vLLM prefill in bf16", whole_runs("h200"), "compute_ms"),
        summary("GPU time of a vLLM prefill in bf16", whole_runs("h100"), "compute_ms"),
        summary("GPU time of a vLLM prefill in `fp8-row`", whole_runs("h200", dtype="fp8-row"), "compute_ms"),
        summary("GPU time of a prefill under vLLM's serving setup", served_runs("prefill"), "compute_ms"),
        summary("Step time of those prefills, given the host's speed", served_runs("prefill"), "wall_ms"),
        *map(checked, (*check_serving.decode_checks(), check_families.families(), *check_serving.serving_checks())),
        summary("GPU time of a training step in transformers", training, "compute_ms"),
        summary("Peak memory of those training steps", training, "peak_gib"),
    ]
    return table(["Estimate", "Card", "Runs", "Median error", "Worst error"], rows)


def served() -> str:
    rows = [
        [
            f"{row['model']}{', ' + row['layers'] + ' layers' if row['layers'] else ''}",
            *(row[name] for name in ("mode", "tp", "dtype", "seqlens", "host_us")),
            f"{float(row['compute_ms']):.1f} / {result.compute_ms:.1f}",
            f"{float(row['wall_ms']):.1f} / {result.step_ms:.1f}",
        ]
        for row, result in served_runs("prefill") + served_runs("train")
    ]
    columns = ["Model", "Mode", "TP", "dtype", "Lengths", "`--host-us`"]
    return table([*columns, "GPU ms: real / estimated", "Step ms: real / estimated"], rows)


def measured_layouts() -> str:
    rows = []
    for row, result in check_families.layouts().runs:
        options = (f"--{key.replace('_', '-')} {value}" for key, value in check_families.options_of(row).items())
        step = f"`{' '.join([row['model'], *options])}`"
        rows.append([step, f"{float(row['compute_ms']):,.1f}", f"{result.compute_ms:,.1f}"])
    return table(["Step", "Measured GPU ms", "Estimated GPU ms"], rows)


def public_trained() -> str:
    median = f"The median error is {check_training.median_error():.0%}."
    return f"{table(check_training.COLUMNS, (run.cells() for run in check_training.runs()))}\n\n{median}"


def public_sglang() -> str:
    return table(*check_serving.sglang_table())


def public_served() -> str:
    rows = [
        [
            *(row["model"], row["gpu"].upper(), row["tp"], f"{row['input']} / {row['output']}", row["concurrency"]),
            f"{float(row['ttft_ms']):,.0f} / {check_serving.figure(result, 'ttft_ms'):,.0f}",
            f"{float(row['tpot_ms']):.1f} / {check_serving.figure(result, 'tpot_ms'):.1f}",
        ]
        for row, result in check_serving.runs("public_served")
    ]
    columns = ["Model", "Card", "TP", "Input / output", "Users"]
    return table([*columns, "TTFT ms: real / estimated", "TPOT ms: real / estimated"], rows)


def speedups() -> str:
    rows = []
    for mode, runs in (("prefill", whole_runs("h200") + whole_runs("h100")), ("train", whole_runs("h200", "train"))):
        ours_ms = {row["run"]: result.compute_ms for row, result in runs}
        pairs = list(check_reference.speedup_pairs([row for row, _ in runs], ours_ms))
        slow, fast = check_reference.PAIRS[mode]
        real, errors = [theirs for _, theirs, _ in pairs], [ours - theirs for _, theirs, ours in pairs]
        rows.append([f"`gdn={fast}` over `gdn={slow}`", mode, len(pairs), span(real, ".3f"), span(errors, "+.3f")])
    return table(["Speedup", "Mode", "Pairs of runs", "Real", "Estimated minus real"], rows)


def span(values: Sequence[float], style: str) -> str:
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


ERROR_COLUMNS = "Points", "Median error", "90th percentile", "Worst error"


def error_cells(errors: list[float]) -> list[object]:
    return [len(errors), *(f"{error:.1%}" for error in (*check_held_out.median_and_p90(errors), max(errors)))]


def off_grid() -> str:
    rows = []
    for path in sorted((DATA / "held_out").glob("*.json")):
        points = check_held_out.off_grid(path)
        errors = [abs(result.compute_ms / entry["compute_ms"] - 1) for entry, result in points]
        inside = sum(check_held_out.is_inside_range(*point) for point in points)
        rows.append([path.stem.upper(), *error_cells(errors), inside])
    return table(["Card", *ERROR_COLUMNS, "Inside their range"], rows)


def left_out() -> str:
    found = {gpu: check_held_out.left_out_errors(gpu) for gpu in CARDS}
    rows = [[gpu.upper(), kind, *error_cells(errors)] for gpu in found for kind, errors in found[gpu].items()]
    return table(["Card", "Steps", *ERROR_COLUMNS], rows)


def flashqla() -> str:
    def gains(model: str, tokens: int, tp: int) -> str:
        """Over each rival, as a range over the gate settings."""
        times_ms = {
            (name, gates): layersim.simulate(
                model, tp=tp, seqlens=tokens, gpu="h200", gates=gates, backends={"gdn": name}
            ).total_ms
            for name, gates in product(("flash_qla", "fla", "flashinfer"), GATES)
        }
        return "<br>".join(
            span([100 * (times_ms[rival, gates] / times_ms["flash_qla", gates] - 1) for gates in GATES], "+.1f")
            for rival in ("fla", "flashinfer")
        )

    splits, models = (1, 2, 4, 8), [name for name in model_names() if name.startswith("qwen35")]
    rows = [[m, f"{n:,}", *(gains(m, n, tp) for tp in splits)] for n, m in product((8192, 32768), models)]
    return table(["Model", "Tokens", *(f"TP {tp}" for tp in splits)], rows)


def robots() -> str:
    rows = []
    for row in read_csv(FIGURES / "robots-published.csv"):
        result = layersim.simulate(row["model"], gpu=row["gpu"])
        assert result.control
        action_ms = result.control.stages_ms["action"]
        ours = {"prefix_ms": result.compute_ms - action_ms, "action_ms": action_ms, "call_ms": result.step_ms}
        cells = (f"{row[column] or '-'}<br>**{ms:.1f}**" for column, ms in ours.items())
        rows.append([row["model"], row["gpu"].upper(), row["source"], *cells])
    return table(["Model", "Card", "Source", "Vision and language, ms", "Action network, ms", "Whole call, ms"], rows)


def traces() -> str:
    rows = []
    for name in ("vllm-prefill", "transformers-train"):
        found = layersim.analyze(DATA / f"{name}.pt.trace.json.gz")
        rows.append([f"`{name}.pt.trace.json.gz`", f"{found.total_ms:.2f}", f"{found.unknown_ms / found.total_ms:.1%}"])
    return table(["Trace in `tests/data/`", "Busy ms", "Unknown"], rows)


def engines() -> str:
    def fused(engine: Engine) -> str:
        return ", ".join(f"{size / MIB:g} MiB at TP {tp}" for tp, size in engine.fused_all_reduce)

    def pair(launches: tuple[float, float]) -> str:
        return " + ".join(map(str, launches))

    figures: dict[str, Callable[[Engine], object]] = {
        "Default `--host-us`": lambda e: e.host_us,
        "Default `--host-us` in FP8 and MXFP4": lambda e: e.quantised_host_us,
        "Most tokens in a pass that uses CUDA graphs": lambda e: e.graph_tokens and f"{e.graph_tokens:,}",
        "The engine's own launches in each pass": lambda e: e.own_launches,
        "The same for a dense model without block FP8": lambda e: (
            e.dense_launches[1] if e.dense_launches else e.own_launches
        ),
        "Weight of a launch from compiled code": lambda e: e.dense_launches and e.dense_launches[0],
        "Pause between steps, in launches": lambda e: e.pause_launches,
        "Launches for a decode step, and for each of its tokens": lambda e: e.graph_tokens and pair(e.step_launches),
        "The same for a dense model": lambda e: e.dense_step_launches and pair(e.dense_step_launches),
        "Launches for each draft": lambda e: e.draft_launches,
        "Share of the card's memory that it uses": lambda e: e.memory_share,
        "GiB of that share that is reserved": lambda e: f"{e.reserved_bytes / GIB:g}",
        "Least GiB set aside for activations": lambda e: e.activation_bytes and f"{e.activation_bytes / GIB:g}",
        "Largest all-reduce that is fused with the next norm": fused,
    }
    rows = [[title, *(figure(engine) or "-" for engine in ENGINES.values())] for title, figure in figures.items()]
    return table(["", *(engine.name for engine in ENGINES.values())], rows)


def ops() -> str:
    rows = []
    for family in dict.fromkeys(op.family for op in OPS.values()):
        kin = [op for op in OPS.values() if op.family == family]
        backends = [backend for op in kin for backend in backends_for(op.name).values() if backend.name != "torch"]
        trains = {backend.name for backend in backends if backend.trains}
        marked = (f"**{name}**" if name in trains else name for name in dict.fromkeys(b.name for b in backends))
        variants = names(op.name for op in kin if op.name != family)
        rows.append([f"`{family}`", ", ".join(marked), names(OPS[family].options), variants])
    plain = [str(row[0]) for row in rows if not any(row[1:])]
    listed = table(["Op", "Backends besides `torch`", "Options", "Variants"], (row for row in rows if any(row[1:])))
    return f"{listed}\n\nThese ops have only `torch`: {', '.join(plain)}."


def contract() -> str:
    reference = OPS["gdn"].reference
    head = f"def gdn({', '.join(inspect.signature(reference).parameters)}):"
    body = textwrap.indent(f'"""{inspect.getdoc(reference)}\n"""', "    ")
    return f"```python\n{head}\n{body}\n```"


def shipped() -> str:
    rows = []
    for gpu, mode in product(CARDS, ("prefill", "decode", "train")):
        points = [point for point in store.read(gpu).points if point.mode == mode]
        sampled = {re.split("[,+]", point.subject)[0] for point in points}
        rows.append([gpu.upper(), mode, len(points), ", ".join(name for name in model_names() if name in sampled)])
    return table(["Card", "Mode", "Steps", "Shipped models among them"], rows)


COMPUTED: dict[str, Callable[[], str]] = {
    figure.__name__.replace("_", "-"): figure
    for figure in (
        *(accuracy, served, public_served, speedups, off_grid, left_out, flashqla, robots),
        *(measured_layouts, public_sglang, public_trained, traces, engines, ops, contract, shipped),
    )
}


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def rewritten(text: str, skip: Sequence[str] = ()) -> str:
    def block(match: re.Match[str]) -> str:
        start, kind, name, end = match.groups()
        if name in skip:
            return match[0]
        body = output(name) if kind == "output" else COMPUTED[name]() if name in COMPUTED else measured(name)
        return f"{start}{body}\n{end}"

    return BLOCK.sub(block, text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help=f"leave the slow figures as they are: {', '.join(SLOW)}")
    skip = SLOW if parser.parse_args().quick else ()
    # The docs show the shipped data, without the measurements in the user's store.
    os.environ["LAYERSIM_STORE"] = os.devnull
    for page in pages():
        before = page.read_text(encoding="utf-8")
        if (after := rewritten(before, skip)) != before:
            page.write_text(after, encoding="utf-8")
            print(f"wrote {page.relative_to(ROOT)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
