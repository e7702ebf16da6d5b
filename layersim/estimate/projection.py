"""The cost of a step's calls on a card that has no measurements, scaled from the reference card's estimate."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from layersim.backends import Backend, find_backend
from layersim.backends.roofline import Work, least_work
from layersim.backends.selection import Choice
from layersim.estimate import ratios
from layersim.estimate.estimator import CallEstimate, Estimator, StepEstimate
from layersim.estimate.surface import Surface
from layersim.ops import OPS
from layersim.spec.calls import Call, Shape
from layersim.spec.datasheets import ProjectedCard
from layersim.spec.errors import LayersimError
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow, least_sure

LATENCY_MS = 0.003
"""The time in which a kernel starts and ends. It is about the same on every card."""
EFFICIENCY = 0.85
"""The share of a peak that a good kernel reaches."""
STEP_ERROR, CALL_ERROR = 0.05, 0.1
"""The relative errors of a step and of one call when the H100 is projected; see `scripts/check_projection.py`."""
RATIO_ERROR, ROOFLINE_ERROR = 0.08, 0.15
"""They are added for each unit of the log of the ratio of the cards' peaks, since no card is as like the H200 as the
H100 is. The same script checks the second against the listed cards' ratios."""


class Projection(Estimator):
    """It answers only for whole steps, because the reference card's ranking of backends does not carry over."""

    card: ProjectedCard

    def __init__(self, card: ProjectedCard, base: Estimator, ratios_of: str | None) -> None:
        """`ratios_of` names the table of measured ratios. Without one, every call is scaled by its roofline."""
        self.card, self._base, self._ratios_of = card, base, ratios_of
        self.graph_gap_ms = base.graph_gap_ms
        self._slower_math = base.card.peak_flops / card.peak_flops
        self._slower_memory = base.card.peak_bytes / card.peak_bytes
        self._distance = max(abs(math.log(self._slower_math)), abs(math.log(self._slower_memory)))

    @property
    def has_steps(self) -> bool:
        return self._base.has_steps

    def why_not(self, backend: Backend, values: Values) -> str | None:
        reason = self._base.why_not(backend, values)
        return reason and f"{self.card.name} is projected from the {self._base.card.key.upper()}, and {reason}"

    def surface(self, backend: Backend, values: Values, shapes: Collection[Shape], phase: str = "") -> Surface:
        return self._base.surface(backend, values, shapes, phase)

    def call(self, surface: Surface, call: Call, values: Values, throttle: float) -> CallEstimate:
        raise LayersimError(self.card.no_comparison("the fastest one"))

    def throttle_at(self, clock_mhz: float | None) -> float:
        return 0.0

    def step(
        self,
        calls: Sequence[Call],
        choice: Choice,
        values: Values,
        repeats: Callable[[Call], float] = lambda call: 1,
        period_ms: Callable[[float, Sequence[Sequence[KernelRow]]], float] = lambda busy_ms, kernels: 0,
    ) -> StepEstimate:
        """The card is assumed to lose as much to its power limit as the reference card does."""
        base = self._base.step(calls, choice, values, repeats, period_ms)
        there, counts = dict(zip(calls, base.calls, strict=True)), Counter(calls)
        here = {c: self._projected(c, there[c], find_backend(c.op, choice[c.block, c.op]), values) for c in there}
        base_ms, ms = (sum(n * repeats(c) * found[c].ms for c, n in counts.items()) for found in (there, here))
        # These errors are shared by the calls, so they do not average out.
        far_ms = sum(
            n * repeats(call) * here[call].ms * (RATIO_ERROR if self._ratio(call) else ROOFLINE_ERROR)
            for call, n in counts.items()
        )
        error_ms = math.hypot(base.load_error_ms * ms / base_ms, STEP_ERROR * ms, self._distance * far_ms)
        return StepEstimate(tuple(here[call] for call in calls), 0.0, None, error_ms)

    def _ratio(self, call: Call) -> ratios.Ratio | None:
        return ratios.of_call(self._ratios_of, call) if self._ratios_of else None

    def _projected(self, call: Call, base: CallEstimate, backend: Backend, values: Values) -> CallEstimate:
        if not base.ms:
            return base
        op, work = OPS[call.op], least_work(call, backend, values, self.card)
        latency_ms = min(base.ms, LATENCY_MS * sum(kernel.calls for kernel in base.kernels))
        if ratio := self._ratio(call):
            ms, error = base.ms * ratio.value, ratio.error
            if op.reads_weights or op.reads_cache:
                # A benchmark's small weights stay in a large L2 cache, which those of a real step never do.
                reading_ms = min(base.ms - latency_ms, self._memory_ms(work) / EFFICIENCY)
                ms = max(ms, reading_ms * self._slower_memory)
        else:
            ms, error = latency_ms + self._by_roofline(call, base.ms - latency_ms, work), CALL_ERROR
        ms = max(ms, work.ms)
        return replace(
            base,
            ms=ms,
            error_ms=ms * math.hypot(base.error_ms / base.ms, error),
            source=least_sure((base.source, "projected")),
            kernels=tuple(replace(kernel, ms=kernel.ms * ms / base.ms) for kernel in base.kernels),
        )

    def _by_roofline(self, call: Call, working_ms: float, work: Work) -> float:
        """The time that the roofline explains follows the roofline, and the rest follows the tensor cores.

        An op without matrix arithmetic follows the memory alone.
        """
        if not work.flops:
            return working_ms * self._slower_memory
        op, reference = OPS[call.op], self._base.card
        rates = reference.peak_flops * (1 + op.fp8_math), self.card.fp8_flops if op.fp8_math else self.card.peak_flops
        math_ms, memory_ms = work.flops / rates[0] * 1e3, self._memory_ms(work)
        there_ms, slower_math = max(math_ms, memory_ms), rates[0] / rates[1]
        here_ms = max(math_ms * slower_math, memory_ms * self._slower_memory)
        explained_ms = min(working_ms, there_ms / EFFICIENCY)
        return explained_ms * here_ms / there_ms + (working_ms - explained_ms) * slower_math

    def _memory_ms(self, work: Work) -> float:
        return work.moved_bytes / self._base.card.peak_bytes * 1e3
