"""The report of a training step."""

from typing import cast

from layersim.report.modes.base import Facts, ModeReport, Times, describe_times, merged_phases
from layersim.report.text import format_gib, format_ms, grouped, number
from layersim.spec.request.training import PIPELINE
from layersim.spec.results.comparison import Variant
from layersim.spec.results.modes import Trained
from layersim.spec.results.step import OpRow, Result


class TrainingReport(ModeReport):
    options_title = "training"
    left_out = "data loading, gradient clipping, auxiliary losses, the allocator's fragmentation, trained weights"
    spare_columns = ">peak GiB", ">MFU"

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.options = result.training_options.describe()
        if traffic_ms := cast(Trained, result.mode_record).dp_traffic_ms:
            self.comm_remark = f"; before overlap, the replicas' traffic is {format_ms(traffic_ms)} ms"
        self.mfu_time = "with the bubble" if result.stages else "while the GPU is busy"
        if result.stages:
            self.comm_remark = f", with the pipeline's bubble{self.comm_remark}"

    def headline(self) -> list[str]:
        return [*self.layout(), *self.work()]

    @property
    def busy_ms(self) -> float:
        return self.result.total_ms - self.result.phases_ms.get(PIPELINE, 0)

    def memory_gib(self) -> dict[str, float]:
        return {"gradients": self.result.memory_gib.gradients, "optimizer": self.result.memory_gib.optimizer}

    def facts(self) -> Facts:
        yield "phases", describe_times(self.result.phases_ms)
        if stages := self.result.stages:
            layers = ", ".join(str(stage.layers) for stage in stages)
            peaks = ", ".join(format_gib(stage.memory_gib.peak) for stage in stages)
            yield "stages", f"{layers} layers, with the embedding first and the head last; peaks of {peaks} GiB"

    def highlight(self) -> str:
        mfu, fits = self.result.mfu, ", which does not fit" * (self.result.fits is False)
        memory = f"Memory peaks at {format_gib(self.result.memory_gib.peak)} GiB per rank{fits}"
        return f"{memory}." if mfu is None else f"{memory}, and MFU is {mfu:.1%} {self.mfu_time}."

    def leading_facts(self) -> Facts:
        yield from super().leading_facts()
        if (mfu := self.result.mfu) is not None:
            waiting = f", and {mfu * self.result.total_ms / self.result.step_ms:.1%} with the wait for the host"
            yield "MFU", f"{mfu:.1%} {self.mfu_time}{waiting * self.host_bound}"

    def variant_cells(self, variant: Variant, ops: str, ratio: str) -> dict[str, str]:
        return super().variant_cells(variant, ops, ratio) | {
            ">peak GiB": number(self.result.memory_gib.peak, format_gib),
            ">MFU": number(self.result.mfu, "{:.1%}".format),
        }

    def op_rows(self) -> list[tuple[OpRow, Times]]:
        """Each op of a block has one row, with a column for each phase."""
        groups = grouped(((row.op, row.block, row.backend, row.dtype), row) for row in self.result.ops)
        return [merged_phases(rows) for rows in groups.values()]

    def columns(self, kernels: bool) -> tuple[list[str], list[str]]:
        return ["op", "block", "backend"], [*(["calls"] if kernels else []), *self.result.phases_ms, "ms", "share"]
