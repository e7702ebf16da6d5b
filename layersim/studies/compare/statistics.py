"""Times several setups in alternating rounds, and says which differences are larger than the noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist, variance

from layersim.measure.workers.worker import Progress, prefixed
from layersim.ops import OPS
from layersim.serving.run import gpu_speedup
from layersim.serving.setup import ServingSetup
from layersim.spec.errors import LayersimError
from layersim.spec.request.what_if import Gains
from layersim.spec.results.comparison import Comparison, Variant
from layersim.spec.results.step import OpRow, Result
from layersim.step.estimated import RANGE_ERRORS
from layersim.step.setup import Setup
from layersim.studies.compare.op_time import op_time_ms, served_op_ms
from layersim.studies.evaluate import evaluate, with_what_if

DEFAULT_ROUNDS = 3
CONFIDENCE = 0.95
LEAST_WIDTH = 0.002
"""The least half-width of an interval, because runs in one process agree better than runs on different days."""


@dataclass
class Candidate:
    name: str
    setup: Setup | None = None
    error: str | None = None
    results: list[Result] = field(default_factory=list)
    named: bool = True

    @property
    def median(self) -> Result:
        return sorted(self.results, key=lambda result: result.total_ms)[(len(self.results) - 1) // 2]


def run_comparison(
    candidates: Sequence[Candidate],
    ops: tuple[str, ...],
    rounds: int,
    progress: Progress,
    gains: Mapping[str, Gains] | None = None,
) -> Comparison:
    """`gains` adds named what-if variants of the baseline."""
    if any(candidate.setup and candidate.setup.estimator for candidate in candidates):
        rounds = 0
    for index in range(max(1, rounds)):
        # The order alternates, so that a card which warms up favours no variant.
        for candidate in candidates[:: -1 if index % 2 else 1]:
            if candidate.setup and not candidate.error:
                try:
                    candidate.results.append(evaluate(candidate.setup, prefixed(candidate.name, progress)))
                except LayersimError as error:
                    candidate.error = str(error)
    baseline = next((candidate for candidate in candidates if not candidate.error), None)
    if baseline is None:
        reasons = dict.fromkeys(candidate.error for candidate in candidates)
        raise LayersimError("\n".join(["no variant can run:", *(f"  {reason}" for reason in reasons)]))
    variants = [
        Variant(each.name, error=each.error, named=each.named)
        if each.error
        else _variant(baseline, each, each.median, ops, _width(baseline, each))
        for each in candidates
    ]
    for name, gain in (gains or {}).items():
        assert baseline.setup
        assumed = with_what_if(baseline.setup, baseline.median, gain)
        variants.append(_variant(baseline, replace(baseline, name=name, named=True), assumed, ops, None))
    return Comparison(ops, baseline.name, rounds, tuple(variants))


def _variant(first: Candidate, own: Candidate, result: Result, ops: tuple[str, ...], width: float | None) -> Variant:
    """`result` is the candidate's own, or a what-if of it."""
    assert first.setup and own.setup
    baseline, alike = first.median, _work(first.median) == _work(result)
    # Each replica handles its own sequences, and a speedup compares the times for the same tokens.
    more = result.dp / baseline.dp
    speedup, step_speedup = more * baseline.total_ms / result.total_ms, more * baseline.step_ms / result.step_ms
    if _generates(result):
        speedup, step_speedup = result.tokens_per_s / baseline.tokens_per_s, _rate(result) / _rate(baseline)
    if isinstance(first.setup, ServingSetup) and isinstance(own.setup, ServingSetup):
        before, after = first.setup.runs[id(baseline)], own.setup.runs[id(result)]
        before_ms, op_ms = served_op_ms(first.setup, before, before, ops), served_op_ms(own.setup, after, after, ops)
        same_work_ms = served_op_ms(own.setup, after, before, ops) if alike else 0
        speedup = gpu_speedup(before, after) if alike else speedup
    else:
        before_ms = op_time_ms(first.setup, baseline, baseline, ops)
        op_ms = op_time_ms(own.setup, own.median, result, ops)
        same_work_ms = op_ms * alike
    return Variant(
        own.name,
        result,
        op_ms=op_ms or None,
        op_share=op_ms / result.total_ms or None,
        op_speedup=before_ms / same_work_ms if before_ms and same_work_ms else None,
        speedup=speedup,
        step_speedup=step_speedup,
        interval=None if width is None else (speedup / math.exp(width), speedup * math.exp(width)),
        tie=width is not None and abs(math.log(speedup)) <= width,
        upper_bound=bool(result.what_if and result.what_if.upper_bound),
        named=own.named,
    )


def _generates(result: Result) -> bool:
    """Variants of decode and serving can yield different numbers of tokens, so their rates are compared."""
    return bool(result.decode or result.serving)


def _work(result: Result) -> object:
    """An op's speedup means something only between variants in which this is the same."""
    served = result.serving
    return (
        result.dp,
        result.parallelism.joined_replicas * bool(served),
        result.prefix,
        result.decode,
        served and (served.stream, served.drafts),
    )


def _rate(result: Result) -> float:
    return result.tokens_per_s_per_gpu * result.gpus


def _width(baseline: Candidate, other: Candidate) -> float | None:
    """The half-width of the confidence interval around the log of the speedup."""
    if other is baseline:
        return None
    if other.median.source == "estimated":
        return max(LEAST_WIDTH, _estimate_width(baseline, other))
    logs = [[math.log(result.total_ms) for result in candidate.results] for candidate in (baseline, other)]
    count = len(baseline.results)
    # The speedup is a ratio of medians, which vary a quarter more than means.
    return max(LEAST_WIDTH, _t_quantile(2 * (count - 1)) * 1.25 * math.sqrt(sum(map(variance, logs)) / count))


def _estimate_width(baseline: Candidate, other: Candidate) -> float:
    """Rows with the same backend and shapes in both variants have the same error, so they do not widen the interval."""
    first, second = baseline.median, other.median
    if len({(r.model, r.gpu, r.tp, r.cp, r.gpus, r.dp, r.dtype) for r in (first, second)}) > 1:
        ranges = ((each.compute_range_ms or (0, 0), each.total_ms) for each in (first, second))
        return math.hypot(*((high - low) / 2 / total_ms for (low, high), total_ms in ranges))
    ours, theirs = _rows_by_work(baseline), _rows_by_work(other)
    errors_ms = [(ours.get(key) or theirs[key]).error_ms or 0 for key in ours.keys() ^ theirs.keys()]
    # What the other rows gain or lose through the clock is only known to about half.
    shift_ms = sum(theirs[key].ms - ours[key].ms for key in ours.keys() & theirs.keys())
    return RANGE_ERRORS * math.hypot(*errors_ms, shift_ms / 2) / min(first.total_ms, second.total_ms)


def _rows_by_work(candidate: Candidate) -> dict[tuple[object, ...], OpRow]:
    assert candidate.setup
    request = candidate.setup.request
    calls, values = [call for part in candidate.setup.parts for call in part.plan.calls], request.values

    def work(row: OpRow) -> tuple[object, ...]:
        shapes = frozenset(c.shape for c in calls if c.block == row.block and OPS[c.op].family == row.op)
        return row.block, row.op, row.backend, row.dtype, row.phase, OPS[row.op].setting(values), shapes, request.stream

    return {work(row): row for row in candidate.median.ops if not row.collective}


def _t_quantile(freedom: int) -> float:
    """Student's t, by its expansion around the normal quantile: within 1% from two degrees of freedom."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom ** (power + 1) for power, term in enumerate(terms))
