"""The time of one backend of one op at any shape, from its samples.

A sum of the roofline's terms and the op's other drivers gives the trend. What is interpolated between neighbouring
samples is their efficiency against that trend.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from layersim.backends import Backend
from layersim.estimate.fitting import Array, kriging_weights, nonnegative_relative_fit
from layersim.estimate.footprints import Footprints
from layersim.estimate.load import Sensitivities
from layersim.estimate.records import Sample
from layersim.ops import OPS
from layersim.ops.scan import Scan
from layersim.spec.calls import Shape
from layersim.spec.results.step import RowSource

NEIGHBOURS = 14
ERROR_NEIGHBOURS = 6
# Distances are in doublings of a size.
OTHER_DIMS = 0.5
"""Added between different widths or head counts, for which libraries pick other tiles."""
SWITCH = 6.0
"""The distance between a switch that is on and one that is off."""
NOISE, THROTTLED_NOISE = 0.02, 1.0
"""A throttled sample is noisier, because its correction to the full clock is uncertain."""
SLACK = 0.1
"""How far past the last sample still counts as between samples."""
REACH = 1.0
"""How far in tokens the nearest sample may lie: the calibration grid has steps of two doublings."""
NEAR_SIZES = 1.0
"""Sizes that were not measured count as interpolated if samples within this distance lie on both sides of each."""
REPEAT_ERROR = 0.05
"""The largest error that is expected at a shape that was itself measured."""
LEAST_ERROR, LONE_ERROR, ERROR_PER_DOUBLING = 0.005, 0.3, 0.03
ERROR_PER_HALVING = 0.15
"""Applies below the shortest sample, where fixed costs dominate and longer samples do not show them."""
ERROR_UNVARIED = 0.2
"""Applies to each doubling of a size that is the same in all samples, so that its cost is unknown."""
LIKELY_EFFICIENCY = 1 / 1.5
"""An extrapolation reaches at most this share of its roofline, or the best sample's share if that is higher."""
PROJECTION_ERROR = 0.04
"""The error of a sample that was converted from another card's."""


Extent = tuple[list[float], list[float], set[float]]
"""Some samples' lowest and highest coordinates, and their token counts."""


@dataclass(frozen=True)
class Prediction:
    ms: float
    """At the card's full clock."""
    error: float
    """The relative error: the root mean square of the leave-one-out errors of the nearest samples."""
    extrapolated: bool
    nearest: Sample
    between_sizes: bool = False
    """Whether it is interpolated between other widths or head counts, which is less sure than at measured ones."""

    @property
    def at_measured_sizes(self) -> bool:
        return not (self.extrapolated or self.between_sizes)

    @property
    def source(self) -> RowSource:
        return "extrapolated" if self.extrapolated else "projected" if self.nearest.projected else "interpolated"


class Surface:
    def __init__(self, backend: Backend, samples: Sequence[Sample], sensitivities: Sensitivities) -> None:
        self.backend, self.op, self.card = backend, OPS[backend.op], sensitivities.card
        self.series, self.samples = samples[0].series, samples
        self._names, self._case = list(self.op.sizes(samples[0].shape)), self.op.case(samples[0].shape)
        self._patch = cache(lambda path: _Patch(self, self._by_path[path], sensitivities))
        self.predict, self.covers = (lru_cache(maxsize=1 << 12)(self._predict), lru_cache(maxsize=1 << 8)(self._covers))

    @cached_property
    def _by_path(self) -> dict[str, list[list[Sample]]]:
        """For each of the backend's kernel paths, the samples of each shape."""
        by_shape: dict[Shape, list[Sample]] = {}
        for sample in self.samples:
            by_shape.setdefault(sample.shape, []).append(sample)
        by_path: dict[str, list[list[Sample]]] = {}
        for shape, alike in by_shape.items():
            by_path.setdefault(self.path(shape), []).append(alike)
        return by_path

    @cached_property
    def size(self) -> int:
        """The number of different shapes."""
        return sum(map(len, self._by_path.values()))

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.samples)

    def path(self, shape: Shape) -> str:
        return self.op.dtype(shape) + (self.backend.path(shape)[0] if self.backend.path else "")

    def _covers(self, shape: Shape) -> bool:
        """Kernels that were never measured are not guessed from the library's other kernels."""
        alike = list(self.op.sizes(shape)) == self._names and self.op.case(shape) == self._case
        return alike and self.path(shape) in self._by_path

    def drivers(self, shape: Shape) -> tuple[float, ...]:
        flops, moved = self.op.flops(shape), self.op.bytes(shape)
        own = self.backend.path(shape)[1] if self.backend.path else ()
        return 1.0, self.op.roofline_ms(shape, self.card), flops, moved, *self.op.drivers(shape), *own

    def coordinates(self, shape: Shape) -> list[float]:
        """The fixed sizes, then the workload. A switch is a size of 0 or 1, and lies far from its opposite."""
        sizes = (math.log2(size) if size else -SWITCH for size in self.op.sizes(shape).values())
        return [*sizes, *map(math.log2, self.op.place(shape))]

    def _predict(self, shape: Shape) -> Prediction:
        return self._patch(self.path(shape)).predict(shape)


class _Patch:
    """The samples of one of a backend's kernel paths."""

    def __init__(self, surface: Surface, groups: list[list[Sample]], sensitivities: Sensitivities) -> None:
        self.surface, self.samples = surface, [alike[-1] for alike in groups]
        shapes = [sample.shape for sample in self.samples]
        merged = [merged_time(alike, sensitivities) for alike in groups]
        times_ms, self.noise = np.array(merged).T
        drivers = np.array([surface.drivers(shape) for shape in shapes])
        if len(shapes) < 2 * drivers.shape[1]:
            # Too few to fit a trend: the roofline and one launch stand in for it.
            self.trend = np.array([2e-3, 1, *[0] * (drivers.shape[1] - 2)])
        else:
            self.trend = nonnegative_relative_fit(drivers, times_ms)
        self.residuals = np.log(times_ms / (drivers @ self.trend))
        self._best_efficiency = max(LIKELY_EFFICIENCY, float((drivers[:, 1] / times_ms).max()))
        self.points = np.array([surface.coordinates(shape) for shape in shapes])
        self.kinds = {dims: number for number, dims in enumerate(dict.fromkeys(shape.dims for shape in shapes))}
        self.kind = np.array([self.kinds[shape.dims] for shape in shapes])
        self._misses: dict[tuple[int, bool], float] = {}
        self._extents: dict[int, Extent] = {}
        self._near: dict[object, Extent | None] = {}
        self._tokens_axis = len(surface.op.sizes(shapes[0]))
        unvaried = np.flatnonzero(np.ptp(self.points[:, : self._tokens_axis], axis=0) == 0).tolist()
        self._unvaried = [(axis, float(self.points[0, axis])) for axis in unvaried]
        self._fewest_tokens = float(self.points[:, self._tokens_axis].min())

    def predict(self, shape: Shape) -> Prediction:
        coordinates, kind = self.surface.coordinates(shape), self.kinds.get(shape.dims, -1)
        distances = self._distances(np.array(coordinates), kind)
        residual, nearest = self._interpolate(distances)
        # For an unseen width or head count, each neighbour's error is found without any sample of its own sizes.
        misses = [self._miss(index, kind < 0) for index in nearest[:ERROR_NEIGHBOURS].tolist()]
        error = math.sqrt(sum(miss**2 for miss in misses) / len(misses))
        around = self._around(shape.dims, coordinates) if kind < 0 else None
        tokens = coordinates[self._tokens_axis]
        beyond = _beyond(coordinates, tokens, self._extent(kind))
        if distances[nearest[0]] == 0:
            error = min(error, REPEAT_ERROR)
        if kind >= 0 and beyond <= SLACK:
            # Leaving a sample out opens a gap of two steps of the grid, and a query lies within half a step.
            error *= min(1.0, math.sqrt(distances[nearest[0]] + 0.1))
        shorter = max(0.0, self._fewest_tokens - tokens)
        unvaried = sum(min(abs(coordinates[axis] - only), SWITCH / 2) for axis, only in self._unvaried)
        further = ERROR_PER_DOUBLING * max(0.0, beyond), ERROR_PER_HALVING * shorter, ERROR_UNVARIED * unvaried
        projected = PROJECTION_ERROR * self.samples[nearest[0]].projected
        error = max(LEAST_ERROR, math.hypot(error, *further, projected))
        drivers = self.surface.drivers(shape)
        ms = float(np.dot(drivers, self.trend)) * math.exp(residual)
        outside = beyond > SLACK if kind >= 0 else not around or _beyond(coordinates, tokens, around) > SLACK
        if outside:
            ms = max(ms, drivers[1] / self._best_efficiency)
        return Prediction(ms, error, outside, self.samples[nearest[0]], kind < 0 and not outside)

    def _around(self, dims: object, coordinates: list[float]) -> Extent | None:
        """The extent of the samples whose sizes are all near these. A scan has none, as its heads matter too much."""
        if dims not in self._near:
            axes = self._tokens_axis
            near = np.abs(self.points[:, :axes] - coordinates[:axes]).max(axis=1, initial=0) <= NEAR_SIZES
            self._near[dims] = (
                self._bounds(self.points[near]) if near.any() and not isinstance(self.surface.op, Scan) else None
            )
        return self._near[dims]

    def _extent(self, kind: int) -> Extent:
        """That of the samples with these sizes, or of all samples if none has them."""
        if kind not in self._extents:
            self._extents[kind] = self._bounds(self.points[self.kind == kind] if kind >= 0 else self.points)
        return self._extents[kind]

    def _bounds(self, points: Array) -> Extent:
        return points.min(axis=0).tolist(), points.max(axis=0).tolist(), set(points[:, self._tokens_axis].tolist())

    def _distances(self, point: Array, kind: int) -> Array:
        return _lengths(self.points - point) + OTHER_DIMS * (self.kind != kind)

    def _interpolate(self, distances: Array) -> tuple[float, np.ndarray]:
        last = min(NEIGHBOURS, len(distances)) - 1
        (close,) = (distances <= np.partition(distances, last)[last]).nonzero()
        nearest = close[distances[close].argsort(kind="stable")[:NEIGHBOURS]]
        nearest = nearest[np.isfinite(distances[nearest])]
        points, kinds = self.points[nearest], self.kind[nearest]
        between = _lengths(points[:, None] - points) + OTHER_DIMS * (kinds[:, None] != kinds)
        weights = kriging_weights(between, distances[nearest], self.noise[nearest])
        return float(weights @ self.residuals[nearest]), nearest

    def _miss(self, index: int, whole_kind: bool) -> float:
        """The log error at a sample when it is left out."""
        if (index, whole_kind) not in self._misses:
            distances = self._distances(self.points[index], self.kind[index])
            distances[self.kind == self.kind[index] if whole_kind else index] = np.inf
            others = np.isfinite(distances).any()
            miss = self._interpolate(distances)[0] - self.residuals[index] if others else LONE_ERROR
            self._misses[index, whole_kind] = float(miss)
        return self._misses[index, whole_kind]


def _lengths(vectors: Array) -> Array:
    """Along a short last axis, `einsum` is several times as fast as `sum`."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _beyond(coordinates: list[float], tokens: float, extent: Extent) -> float:
    """By how many doublings a point lies outside the samples' bounds, or out of their token counts' reach."""
    low, high, counts = extent
    outside = max(max(least - at, at - most) for least, at, most in zip(low, coordinates, high, strict=True))
    return max(outside, min(abs(count - tokens) for count in counts) - REACH)


def merged_time(alike: list[Sample], sensitivities: Sensitivities) -> tuple[float, float]:
    """The time at the full clock of samples of one shape, and how noisy it is."""
    logs = trust = 0.0
    for sample in alike:
        weight = sample.trust or 1 / (NOISE + THROTTLED_NOISE * sensitivities.throttle(sample.clock_mhz))
        logs += weight * math.log(sensitivities.full_clock_ms(sample))
        trust += weight
    return math.exp(logs / trust), 1 / trust
