"""The report of a decode step."""

import math
from collections.abc import Iterator
from typing import cast

from layersim.report.modes.base import Facts, ModeReport, describe_host
from layersim.report.text import MS, format_rate, number
from layersim.spec.engines import ENGINES, LARGEST_GRAPH
from layersim.spec.io.counts import counted
from layersim.spec.request.parallelism import HIGH_THROUGHPUT
from layersim.spec.request.workload import describe_seqlens
from layersim.spec.results.comparison import Variant
from layersim.spec.results.modes import Decoded
from layersim.spec.results.step import Host, Result


class DecodeReport(ModeReport):
    left_out = "prefill, the batch's changes from step to step, sampling other than greedy, trained weights"

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.decoded = cast(Decoded, result.mode_record)
        engines = (engine for engine in ENGINES.values() if result.host and engine.name == result.host.engine)
        has_graphs = any(engine.graph_tokens for engine in engines) and result.all2all != HIGH_THROUGHPUT
        self.in_graph = has_graphs and self.decoded.padded_tokens <= LARGEST_GRAPH

    def inputs(self) -> list[str]:
        return [f"decode of {describe_seqlens(self.result.seqlens)}", *self.decoded.drafts.describe()]

    def headline(self) -> list[str]:
        return [*self.layout(), *self.work()]

    def leading_facts(self) -> Facts:
        result, total = self.result, _tokens_per_s(self.result)
        rates = [f"{format_rate(total)} tokens/s on {self.describe_gpus()}"]
        rates += [f"{format_rate(result.tokens_per_s_per_gpu)} for each GPU"] * (result.gpus > 1)
        rates += [f"{format_rate(total / result.dp / len(result.seqlens))} for each sequence"] * (
            len(result.seqlens) > 1
        )
        yield "rate", ", ".join(rates)

    def host_fact(self, host: Host) -> str:
        if not self.in_graph:
            return super().host_fact(host)
        return f"{MS.show(host.ms)}: {describe_host(host)}, to schedule the step and prepare its inputs"

    @property
    def waits_for_launches(self) -> bool:
        return self.host_bound and not self.in_graph

    @staticmethod
    def describe_remedy(host_us: float) -> str:
        return (
            f"A faster host, at --host-us {math.floor(host_us * 10) / 10:g} or less, would uncover the gain "
            "(--host-us 0 shows it)."
        )

    def facts(self) -> Facts:
        sequences, drafts, padded = len(self.result.seqlens), self.decoded.drafts.count, self.decoded.padded_tokens
        tokens = sequences * (1 + drafts)
        text = f"{counted(tokens, 'token')} for {counted(sequences, 'sequence')}"
        text += f" with {counted(drafts, 'draft')}{' each' * (sequences > 1)}" if drafts else ""
        text += f", padded to {padded:,} as for a CUDA graph" if padded > tokens else ", with no padding"
        yield "batch", text + f"; KV cache in {self.result.kv_dtype}" * bool(self.result.memory_gib.kv)

    def wall_fact(self, wall_ms: float) -> tuple[str, str]:
        if self.result.gpu == "cpu":
            return super().wall_fact(wall_ms)
        return "graph", f"{MS.show(wall_ms)} wall as one CUDA graph{self.launches()}"

    def variant_notes(self, baseline: Result) -> list[str]:
        text = "speedups are of the tokens generated each second, so a longer step with drafts can still gain"
        return [text] * bool(self.decoded.drafts.count)

    def variant_cells(self, variant: Variant, ops: str, ratio: str) -> dict[str, str]:
        rate = {">tokens/s per GPU": number(self.result.tokens_per_s_per_gpu, format_rate)}
        return rate | super().variant_cells(variant, ops, ratio)

    def changes(self, variant: Variant, before: Result) -> Iterator[tuple[str, float | None, str]]:
        """Drafts make a step longer and decoding faster, so the rates are given and not the times."""
        rates = (format_rate(_tokens_per_s(result)) for result in (before, self.result))
        yield "decoding", variant.step_speedup or variant.speedup, "{} to {} tokens/s".format(*rates)


def _tokens_per_s(result: Result) -> float:
    """The rate of all GPUs, with any wait for the host."""
    return result.tokens_per_s_per_gpu * result.gpus
