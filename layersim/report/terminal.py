"""The report that `layersim run` prints."""

from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from layersim.report.facts import (
    comm_source,
    describe_gains,
    describe_load,
    describe_phases,
    describe_ranks,
    describe_split,
    launch_bound,
    left_out,
)
from layersim.report.phases import by_op
from layersim.report.tables import MAX_WIDTH
from layersim.report.text import (
    clip,
    counted,
    format_count,
    format_gib,
    format_ms,
    format_ratio,
    format_share,
    gpu_name,
    kernel_name,
    printable,
)
from layersim.spec.describing import describe_work
from layersim.spec.result import OpRow, Result
from layersim.spec.training import PHASES

_KEY_WIDTH = 10
_MIN_NAME_WIDTH = 7
_NUMBERS = ("calls", "ms", "share", "roofline")


def print_result(result: Result, console: Console, kernels: bool = False) -> None:
    """Print the headline, the ops by share (with `kernels`, each op's kernels too) and the small print."""
    width = min(console.width, MAX_WIDTH)
    lines = [line for text in _headline(result) for line in text.wrap(console, width)]
    for key, value in _facts(result):
        lines += _keyed(key, value, console, width)
    lines += [Text(), *_table(result, kernels, width), Text()]
    for key, value in _small_print(result):
        lines += _keyed(key, value, console, width, "yellow" if key == "warning" else "dim")
    for line in lines:
        line.rstrip()
        # Soft wrapping never crops, so a very narrow terminal folds a row rather than losing digits.
        console.print(line, soft_wrap=True)


def _headline(result: Result) -> Iterator[Text]:
    parts = [result.dtype, describe_work(result)]
    if not result.control:
        chunks = f"chunks of {result.chunk:,}" if result.chunk else "unchunked"
        parts = [describe_split(result), *parts, *([] if result.training else [chunks])]
    yield Text.assemble((printable(result.model), "bold"), ": ", printable(", ".join(parts)))
    rate = f", {result.tokens_per_s:,.0f} tokens/s" if result.total_ms else ""
    if control := result.control:
        rate = f" busy, {control.hz:,.1f} Hz with CUDA graphs," if control.hz else ""
    where = "estimated for" if result.source == "estimated" else "on"
    yield Text(f"{format_ms(result.total_ms)} ms{rate} {where} {gpu_name(result.gpu)}", style="bold")


def _facts(result: Result) -> Iterator[tuple[str, str]]:
    if what_if := result.what_if:
        assumed, baseline = describe_gains(what_if), format_ms(what_if.baseline_total_ms)
        yield "what if", f"{assumed}: upper bound of {what_if.speedup:.3f}x on the model, from {baseline} ms"
    yield "compute", _compute(result)
    if control := result.control:
        yield "stages", ", ".join(f"{stage} {format_ms(ms)} ms" for stage, ms in control.stages_ms.items())
        if control.graph_ms:
            yield "graph", f"{format_ms(control.graph_ms)} ms wall as one CUDA graph"
    if any(row.collective for row in result.ops):
        traffic_ms = result.training.dp_traffic_ms if result.training else 0
        hidden = f"; before overlap, the replicas' traffic is {format_ms(traffic_ms)} ms" if traffic_ms else ""
        yield "comm", f"{format_ms(result.comm_ms)} ms {comm_source(result)}{hidden}"
    if result.ranks:
        yield "ranks", describe_ranks(result.ranks)
    if result.training:
        yield "phases", describe_phases(result)
    yield ("launches" if result.wall_ms is None else "eager"), _eager(result)
    yield "memory", _memory(result)
    setup = {"preset": result.preset, "gates": result.gates, "routing": result.routing}
    yield "setup", ", ".join(f"{name} {value}" for name, value in setup.items() if value)


def _compute(result: Result) -> str:
    text = f"{format_ms(result.compute_ms)} ms {result.source}"
    if result.source == "estimated":
        if result.compute_range_ms:
            low, high = map(format_ms, result.compute_range_ms)
            text += f" (range {low} to {high})"
        return f"{text} from stored measurements; nothing was run"
    if result.layers_built < result.layers:
        text += f": {result.layers_built} of {result.layers} layers run and scaled"
    else:
        text += f": all {result.layers} layers run" if result.layers > 1 else ": its one layer run"
    readings = describe_load(result.load)
    return f"{text} ({readings})" if readings else text


def _eager(result: Result) -> str:
    if result.wall_ms is None:
        return f"{result.launches:,}; the total assumes no gaps between them"
    text = f"{format_ms(result.wall_ms)} ms wall"
    if result.control and result.control.eager_hz:
        text += f" ({result.control.eager_hz:,.1f} Hz)"
    if result.gpu == "cpu":
        return text
    text += f", {counted(result.launches, 'launch', 'launches')}"
    if launch_bound(result):
        text += ": launch-bound (the total omits gaps)"
    return text


def _memory(result: Result) -> str:
    memory = result.memory_gib
    verdict = {True: ", fits", False: ", DOES NOT FIT", None: ""}[result.fits]
    parts = {
        "weights": memory.weights,
        **(
            {"gradients": memory.gradients, "optimizer": memory.optimizer}
            if result.training
            else {"state": memory.state, "KV": memory.kv}
        ),
        "activations": memory.activations,
    }
    detail = ", ".join(f"{name} {format_gib(gib)}" for name, gib in parts.items())
    return f"{format_gib(memory.peak)} GiB peak per rank{verdict}: {detail}"


def _small_print(result: Result) -> Iterator[tuple[str, str]]:
    if result.versions:
        yield "versions", ", ".join(f"{name} {version}" for name, version in result.versions.items())
    for note in result.notes:
        yield "note", note
    for warning in result.warnings:
        yield "warning", warning
    yield "left out", left_out(result)


def _keyed(key: str, value: str, console: Console, width: int, style: str = "") -> list[Text]:
    """`key  value`, with long values wrapped under themselves."""
    text = Text(printable(value), style=style)
    text.highlight_words(["launch-bound", "DOES NOT FIT", "upper bound"], "bold yellow")
    return [
        Text.assemble(((key if index == 0 else "").ljust(_KEY_WIDTH), style or "dim"), line)
        for index, line in enumerate(text.wrap(console, max(width - _KEY_WIDTH, 20)))
    ]


def _table(result: Result, kernels: bool, width: int) -> Iterator[Text]:
    """Laid out here rather than by Rich, whose cells cannot span columns as a kernel's name must."""
    lines = by_op(result.ops) if result.training else [(row, {}) for row in result.ops]
    lines.sort(key=lambda line: -line[0].ms)
    ops = [row for row, _ in lines]
    names = ["op", "block", "backend"]
    figures = list(_NUMBERS if any(row.roofline_ms for row in ops) else _NUMBERS[:-1])
    if result.training:
        figures = [*(["calls"] if kernels else []), *result.phases_ms, "ms", "share"]
    elif len({row.phase for row in ops}) > 1:
        names.append("phase")
    if len({row.source for row in ops}) > 1:
        figures.append("source")

    total_ms = result.total_ms
    rows = [({column: column for column in names + figures}, "bold")]
    for op, phases in lines:
        rows.append((_op_cells(op, total_ms) | {phase: format_ms(ms) for phase, ms in phases.items()}, ""))
        for kernel in sorted(op.kernels if kernels else (), key=lambda kernel: -kernel.ms):
            cells = _time_cells(kernel.calls, kernel.ms, total_ms)
            rows.append(({"kernel": printable(kernel_name(kernel.name)), **cells}, "dim"))

    widths = {column: max(cell_len(cells.get(column, "")) for cells, _ in rows) for column in names + figures}
    gap = " " * (2 if sum(widths.values()) + 2 * (len(widths) - 1) <= width else 1)
    room = width - sum(widths[column] + len(gap) for column in figures)

    def names_width() -> int:
        return sum(widths[column] for column in names) + len(gap) * (len(names) - 1)

    while names_width() > room and widths[widest := max(names, key=widths.__getitem__)] > _MIN_NAME_WIDTH:
        widths[widest] -= 1
    longest_kernel = max(cell_len(cells.get("kernel", "")) for cells, _ in rows)
    left_width = max(names_width(), min(room, longest_kernel + 2))

    for cells, style in rows:
        if "kernel" in cells:
            left = "  " + clip(cells["kernel"], left_width - 2)
        else:
            left = gap.join(set_cell_size(clip(cells[name], widths[name]), widths[name]) for name in names)
        right = (
            (str.rjust if column in (*_NUMBERS, *PHASES) else str.ljust)(cells.get(column, ""), widths[column])
            for column in figures
        )
        yield Text(gap.join([set_cell_size(left, left_width), *right]), style=style)


def _op_cells(op: OpRow, total_ms: float) -> dict[str, str]:
    title = op.op if op.dtype == "bf16" else f"{op.op} fp8"
    names = {"op": title, "block": op.block, "backend": op.backend, "phase": op.phase, "source": op.source}
    return {
        **{column: printable(name) for column, name in names.items()},
        **_time_cells(op.calls, op.ms, total_ms),
        "roofline": format_ratio(op.ms / op.roofline_ms) if op.roofline_ms and op.ms else "-",
    }


def _time_cells(calls: float, ms: float, total_ms: float) -> dict[str, str]:
    return {"calls": format_count(calls), "ms": format_ms(ms), "share": format_share(ms, total_ms)}
