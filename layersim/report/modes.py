"""All that differs between the reports of a prefill, a training step and a robot model's call.

A new mode is a subclass of `ModeReport`, entered in `_REPORTS` under the `kind` of its `ModeRecord`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from layersim.report.text import Table, counted, format_ms, grouped, number
from layersim.spec.models.catalog import load_model, model_names
from layersim.spec.models.robot import VlaConfig
from layersim.spec.results.modes import Control, Trained
from layersim.spec.results.step import OpRow, Result, least_sure
from layersim.spec.results.sweep import Sweep

Runs = Sequence[tuple[str, Result]]
"""Results with the names that a report gives them."""
Facts = Iterator[tuple[str, str]]
"""Short keys with their sentences, such as `memory` and the peak per rank."""


class ModeReport:
    """The report of a prefill. Other modes override what differs."""

    noun = "step"
    left_out = "decode, scheduling, sampling, trained weights"
    options: Sequence[str] = ()
    """How the step was set up, in the words that follow its inputs in a headline."""
    options_title = "options"
    comm_remark = eager_remark = ""
    """Added to the facts about communication and about the eager wall time."""

    def __init__(self, result: Result) -> None:
        self.result = result

    def work(self) -> str:
        inputs = self.result.mode_record.describe_inputs(self.result.mode, self.result.seqlens)
        return ", ".join([inputs, *self.options])

    def headline(self) -> list[str]:
        result = self.result
        chunks = f"chunks of {result.chunk:,}" if result.chunk else "unchunked"
        return [result.parallelism.describe_replica(), result.dtype, self.work(), chunks]

    def rate(self) -> str:
        each, gpus = self.result.tokens_per_s_per_gpu, self.result.gpus
        total = f"{each * gpus:,.0f} tokens/s on {counted(gpus, 'rank' if self.result.gpu == 'cpu' else 'GPU')}"
        return f"{total}, {each:,.0f} for each" if gpus > 1 else total

    def memory_gib(self) -> dict[str, float]:
        """What the rank holds besides weights and activations."""
        return {"state": self.result.memory_gib.state, "KV": self.result.memory_gib.kv}

    def facts(self) -> Facts:
        yield from ()

    def op_rows(self) -> list[tuple[OpRow, dict[str, float]]]:
        """The rows of the terminal's table, each with its times in the mode's own columns."""
        return [(row, {}) for row in self.result.ops]

    def columns(self, kernels: bool) -> tuple[list[str], list[str]]:
        """The terminal's columns of names, and those of numbers."""
        phase = ["phase"] if len({row.phase for row in self.result.ops}) > 1 else []
        roofline = ["roofline"] if any(row.roofline_ms for row in self.result.ops) else []
        return ["op", "block", "backend", *phase], ["calls", "ms", "share", *roofline]

    @staticmethod
    def page_tables(runs: Runs) -> Iterator[tuple[str, str, Table]]:
        """The CSS class, title and table of each section that a page adds for the runs of this mode."""
        yield from ()


class TrainingReport(ModeReport):
    options_title = "training"
    left_out = "data loading, gradient clipping, auxiliary losses, the allocator's fragmentation, trained weights"

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.options = result.training_options.describe()
        if traffic_ms := cast(Trained, result.mode_record).dp_traffic_ms:
            self.comm_remark = f"; before overlap, the replicas' traffic is {format_ms(traffic_ms)} ms"

    def headline(self) -> list[str]:
        return [self.result.parallelism.describe_replica(), self.result.dtype, self.work()]

    def memory_gib(self) -> dict[str, float]:
        return {"gradients": self.result.memory_gib.gradients, "optimizer": self.result.memory_gib.optimizer}

    def facts(self) -> Facts:
        phases, mfu = _times(self.result.phases_ms), self.result.mfu
        yield "phases", phases if mfu is None else f"{phases}; MFU {mfu:.1%}"

    def op_rows(self) -> list[tuple[OpRow, dict[str, float]]]:
        """Each op of a block has one row, with a column for each phase."""
        groups = grouped(((row.op, row.block, row.backend), row) for row in self.result.ops)
        return [(_merged(rows), {row.phase: row.ms for row in rows}) for rows in groups.values()]

    def columns(self, kernels: bool) -> tuple[list[str], list[str]]:
        return ["op", "block", "backend"], [*(["calls"] if kernels else []), *self.result.phases_ms, "ms", "share"]


class RobotReport(ModeReport):
    noun = "call"
    left_out = "image preprocessing, position embeddings, the sampler's update, trained weights"

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.control = cast(Control, result.mode_record)
        self.eager_remark = f" ({self.control.eager_hz:,.1f} Hz)" if self.control.eager_hz else ""

    def headline(self) -> list[str]:
        return [self.result.dtype, self.work()]

    def rate(self) -> str:
        return f"{self.control.hz:,.1f} Hz with CUDA graphs" if self.control.hz else ""

    def facts(self) -> Facts:
        yield "stages", _times(self.control.stages_ms)
        if self.control.graph_ms:
            yield "graph", f"{format_ms(self.control.graph_ms)} ms wall as one CUDA graph"

    @staticmethod
    def page_tables(runs: Runs) -> Iterator[tuple[str, str, Table]]:
        controls = [(name, RobotReport(result).control) for name, result in runs]
        stages = dict.fromkeys(stage for _, control in controls for stage in control.stages_ms)
        times = ">graph ms", *(f">{stage} ms" for stage in stages)
        rows = [
            [
                name,
                *(number(hz, "{:,.1f}".format) for hz in (control.hz, control.eager_hz)),
                *(number(ms, format_ms) for ms in (control.graph_ms, *map(control.stages_ms.get, stages))),
                *(number(count, str) for count in (control.views, control.steps)),
            ]
            for name, control in controls
        ]
        headers = "run", ">Hz with CUDA graphs", ">Hz eager", *times, ">views", ">steps"
        yield "control", "Control rate", (headers, rows)


_REPORTS = {"prefill": ModeReport, "train": TrainingReport, "robot": RobotReport}


def mode_report(result: Result) -> ModeReport:
    return _REPORTS[result.mode_record.kind](result)


def sweep_modes(sweep: Sweep) -> list[type[ModeReport]]:
    """The mode of each point. Only shipped models are looked up, because a saved sweep's model files may be gone."""
    models = [str(row.settings.get("model")).lower() for row in sweep.rows]
    robots = {name for name in model_names() if name in models and isinstance(load_model(name), VlaConfig)}
    modes = (str(row.settings.get("mode")) for row in sweep.rows)
    return [
        _REPORTS.get("robot" if name in robots else mode, ModeReport) for name, mode in zip(models, modes, strict=True)
    ]


def _times(times_ms: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_ms(ms)} ms" for name, ms in times_ms.items())


def _merged(rows: list[OpRow]) -> OpRow:
    source, kernels = least_sure(row.source for row in rows), tuple(kernel for row in rows for kernel in row.kernels)
    return replace(rows[0], source=source, ms=sum(row.ms for row in rows), kernels=kernels)
