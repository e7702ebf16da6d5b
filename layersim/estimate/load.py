"""How far a step's power draw lowers the card's clock, and what that costs each op.

The throttle is log(full clock / clock). An op's time grows by exp(sensitivity * throttle).
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median, quantiles

import numpy as np

from layersim.estimate.fitting import Array, robust_fit
from layersim.estimate.records import MeasuredStep, Sample
from layersim.ops import OPS
from layersim.spec.calls import Shape
from layersim.spec.cards import Card

PROBE_NOISE = 0.015
CLEAR_THROTTLE = 0.06
"""Below this, a rested and a loaded time differ by too little to give a sensitivity."""
UNKNOWN_SENSITIVITY = 0.5
GPU_BOUND = 1.05
"""A step counts as GPU-bound if its wall time over its busy time is below this."""
FEWEST_POINTS = 8
FP8_POWER = 1.35
"""FP8 arithmetic throttles a card this many times as much as bf16 arithmetic, in prefills on the H100 and H200. The
factor is used for a mode whose stored steps include no FP8 step that kept the GPU busy."""


@dataclass(frozen=True)
class Demand:
    """The work that a step asks of the card, and its time at the full clock."""

    busy_ms: float
    flops: float
    moved_bytes: float
    calls: float
    fp8_flops: float = 0.0
    """The part of `flops` that is in FP8, which draws another power."""

    @staticmethod
    def of(calls: Iterable[tuple[str, Shape, float, float]]) -> "Demand":
        """Sums the calls, each given as its op, shape, time and count."""
        busy_ms = flops = moved_bytes = total = fp8_flops = 0.0
        for name, shape, ms, count in calls:
            flops_each, bytes_each, fp8_math = _work(name, shape)
            own_flops = flops_each * count
            busy_ms += ms * count
            flops += own_flops
            moved_bytes += bytes_each * count
            total += count
            fp8_flops += own_flops * fp8_math
        return Demand(busy_ms, flops, moved_bytes, total, fp8_flops)


@lru_cache(maxsize=1 << 14)
def _work(name: str, shape: Shape) -> tuple[float, float, bool]:
    op = OPS[name]
    return op.flops(shape), op.bytes(shape), op.fp8_math


class Sensitivities:
    """How each op's time follows the clock, fitted to calls that were timed both after a rest and under load."""

    def __init__(self, card: Card, points: Sequence[MeasuredStep]) -> None:
        clocks = [sample.clock_mhz for point in points for sample in point.samples[:1] if sample.clock_mhz]
        clocks += [point.rested_clock_mhz for point in points if point.rested_clock_mhz]
        self.card = card
        self.full_mhz = quantiles(clocks, n=5, method="inclusive")[3] if clocks[1:] else float(sum(clocks))
        # The samples have few different clocks, and many share a shape.
        self.throttle, self.of = lru_cache(maxsize=1 << 12)(self._throttle), lru_cache(maxsize=1 << 15)(self._of)
        pairs: dict[tuple[str, ...], list[tuple[float, float]]] = {}
        for point in points:
            drop = self.throttle(point.clock_mhz)
            if not point.rested_clock_mhz or self.throttle(point.rested_clock_mhz) or drop <= CLEAR_THROTTLE:
                continue
            for sample in point.samples:
                if sample.rested_ms:
                    op, sensitivity = sample.series.op, math.log(sample.ms / sample.rested_ms) / drop
                    pair = self._balance(op, sample.shape), sensitivity
                    pairs.setdefault(_curve_key(op, sample.shape), []).append(pair)
        self._curves = {op: _curve(found) for op, found in pairs.items()}

    def _throttle(self, clock_mhz: float) -> float:
        drop = math.log(self.full_mhz / clock_mhz) if clock_mhz and self.full_mhz else 0.0
        return drop if drop > PROBE_NOISE else 0.0

    def _of(self, op: str, shape: Shape) -> float:
        if not (curve := self._curves.get(_curve_key(op, shape)) or self._curves.get((OPS[op].family,))):
            return UNKNOWN_SENSITIVITY
        balances, values = curve
        return values[0] if len(balances) == 1 else _interpolated(self._balance(op, shape), balances, values)

    def full_clock_ms(self, sample: Sample) -> float:
        throttle = self.throttle(sample.clock_mhz)
        return sample.ms * math.exp(-throttle * self.of(sample.series.op, sample.shape)) if throttle else sample.ms

    def _balance(self, op: str, shape: Shape) -> float:
        """0 for a call that only moves bytes, 1 for one that only multiplies. The memory clock never drops."""
        arithmetic = OPS[op].arithmetic(shape) / self.card.peak_flops
        return arithmetic / (arithmetic + OPS[op].bytes(shape) / self.card.peak_bytes)


def _interpolated(x: float, xs: list[float], ys: list[float]) -> float:
    """`np.interp` for one point, in a tenth of its time."""
    at = bisect_right(xs, x)
    if at in (0, len(xs)):
        return ys[max(0, at - 1)]
    return (ys[at] - ys[at - 1]) / (xs[at] - xs[at - 1]) * (x - xs[at - 1]) + ys[at - 1]


def _curve_key(op: str, shape: Shape) -> tuple[str, ...]:
    return op, *OPS[op].case(shape)


def _curve(pairs: list[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """Splits the balances from 0 to 1 into quarters, and returns each quarter's median balance and sensitivity."""
    quarters = ([pair for pair in pairs if min(int(pair[0] * 4), 3) == quarter] for quarter in range(4))
    medians = [list(map(median, zip(*quarter, strict=True))) for quarter in quarters if quarter]
    return [balance for balance, _ in medians], [min(max(value, 0.0), 1.0) for _, value in medians]


class LoadModel:
    """Predicts a step's throttle. It is fitted to the stored steps' clocks, never to a whole model's time.

    A step that keeps the GPU busy is throttled according to its use of the tensor cores and of memory. One that
    waits for the host draws less power in proportion, and is throttled less or not at all. A throttled card's clock
    also dips now and then, by as much as the long runs among the points show.
    """

    def __init__(self, sensitivities: Sensitivities, points: Sequence[MeasuredStep], dips: float) -> None:
        self._card, self._dips = sensitivities.card, dips
        steps = [(point, demand_of(point, sensitivities)) for point in points if point.clock_mhz and not point.graph_ms]
        steps = [(point, demand) for point, demand in steps if demand.calls]
        throttles = np.array([sensitivities.throttle(point.usual_clock_mhz or point.clock_mhz) for point, _ in steps])
        walls = np.array([point.wall_ms for point, _ in steps])
        waiting = walls / np.array([point.busy_ms for point, _ in steps])
        uses = np.array([self._utilisations(demand) for _, demand in steps]).reshape(-1, 4)
        busy = waiting < GPU_BOUND
        if busy.sum() >= FEWEST_POINTS:
            self._weights = robust_fit(uses[busy], throttles[busy], scale=0.02)
            self._most = float(throttles[busy].max())
            self.error = float(np.std(throttles[busy] - uses[busy] @ self._weights))
            if not uses[busy, 2].any():
                self._weights[2] = FP8_POWER * self._weights[1]
        else:
            self._most = float(np.median(throttles[busy])) if busy.any() else 0.0
            self._weights, self.error = np.array([self._most, 0, 0, 0]), CLEAR_THROTTLE
        sustained = np.clip(uses @ self._weights, 0, self._most)
        duties = np.minimum(1, np.array([demand.busy_ms for _, demand in steps]) / walls)

        def misfit(relief: float) -> float:
            return float(np.abs(np.maximum(0, sustained + relief * np.log(duties)) - throttles)[~busy].sum())

        self._relief = min(np.linspace(2, 0.2, 19).tolist(), key=misfit)

    def throttle(self, demand: Demand, period_ms: float) -> tuple[float, float]:
        """The expected throttle and its standard error, if a new step starts every `period_ms`."""
        sustained = min(max(0.0, float(self._utilisations(demand) @ self._weights)), self._most)
        relieved = sustained + self._relief * math.log(min(1.0, demand.busy_ms / period_ms) if period_ms else 1.0)
        # Just short of the limit, another card of this kind may reach it.
        error = float(np.clip(self.error + relieved, 0, self.error)) * (sustained > 0)
        return max(0.0, relieved) * (1 + self._dips), error

    def _utilisations(self, demand: Demand) -> Array:
        seconds, card = demand.busy_ms / 1e3, self._card
        bf16_s, fp8_s = (demand.flops - demand.fp8_flops) / card.peak_flops, demand.fp8_flops / card.peak_flops / 2
        return np.array([seconds, bf16_s, fp8_s, demand.moved_bytes / card.peak_bytes]) / seconds


def demand_of(point: MeasuredStep, sensitivities: Sensitivities) -> Demand:
    if point.totals:
        return Demand(*point.totals.demand)
    own = (sample for sample in point.samples if sample.calls)
    return Demand.of((s.series.op, s.shape, sensitivities.full_clock_ms(s), s.calls) for s in own)


def dip_share(sensitivities: Sensitivities, points: Iterable[MeasuredStep]) -> float | None:
    """What the clock's dips add to the throttle, as a share of it. None if too few long runs were throttled."""
    runs = [(p.clock_mhz, p.usual_clock_mhz) for p in points if p.usual_clock_mhz]
    throttles = [(sensitivities.throttle(mean), sensitivities.throttle(usual)) for mean, usual in runs]
    clear = [(mean, usual) for mean, usual in throttles if usual > CLEAR_THROTTLE]
    if len(clear) < FEWEST_POINTS:
        return None
    return max(0.0, sum(mean for mean, _ in clear) / sum(usual for _, usual in clear) - 1)
