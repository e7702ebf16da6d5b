"""The cost of a step's calls on one card, from the store."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from statistics import median

from layersim.backends import Backend, find_backend, plugins, versions
from layersim.backends.roofline import gradients_are_views, launches_nothing, least_work
from layersim.backends.selection import Choice
from layersim.estimate import store
from layersim.estimate.load import Demand, LoadModel, Sensitivities, dip_share
from layersim.estimate.records import MeasuredStep, Sample, Series
from layersim.estimate.store import Contents
from layersim.estimate.summary import Summary, packed
from layersim.estimate.surface import Prediction, Surface
from layersim.ops import OPS
from layersim.spec.calls import NO_BACKWARD, Call, Footprint, Shape
from layersim.spec.cards import REFERENCE_CARD, Card
from layersim.spec.datasheets import ProjectedCard
from layersim.spec.errors import LayersimError, listing
from layersim.spec.models.config import DTYPES
from layersim.spec.request.training import FORWARD
from layersim.spec.request.values import Values
from layersim.spec.results.step import KernelRow, RowSource


@dataclass(frozen=True)
class CallEstimate:
    ms: float
    error_ms: float
    source: RowSource
    kernels: tuple[KernelRow, ...]
    """The nearest sample's kernels, scaled to this call's time."""
    series: Series
    footprint: Footprint

    @property
    def extrapolated(self) -> bool:
        return self.source == "extrapolated"


@dataclass(frozen=True)
class StepEstimate:
    calls: tuple[CallEstimate, ...]
    throttle: float
    clock_mhz: float | None
    load_error_ms: float
    """The standard error that the uncertain clock adds to the scaled step."""


class Estimator:
    def __init__(
        self,
        card: Card,
        points: Sequence[MeasuredStep],
        mode: str = "prefill",
        reference: "Estimator | None" = None,
        summary: Summary | None = None,
    ) -> None:
        """The modes draw different power, so each is estimated from its own points.

        `reference` is a card with the same processor. It supplies the samples that this card lacks, and all footprints.
        `summary` has the samples of those points that hold only their totals.
        """
        self._reference, self._summary = reference, summary
        self.card, self._mode = card, mode
        points = [point for point in points if not card.why_unhealthy(point.clock_mhz)]
        # Files from a later version may hold ops that this one does not have.
        points = [_understood(point) for point in points]
        # How an op follows the clock is known from prefill's rested steps.
        self._sensitivities = Sensitivities(card, [point for point in points if point.mode in (mode, "prefill")])
        dips = dip_share(self._sensitivities, points)
        self._dips: float = dips if dips is not None else reference._dips if reference else 0.0
        points = [point for point in points if point.mode == mode]
        # A backend that has only a forward pass cannot be used in a mode that has a backward one.
        self._phases = {sample.series.phase for point in points for sample in point.samples} - {FORWARD}
        self._phases |= reference._phases if reference else set()
        self._phases |= summary.phases - {FORWARD} if summary else set()
        self._load = LoadModel(self._sensitivities, points, self._dips)
        whole = sorted((point for point in points if not point.totals), key=lambda point: point.measured_at)
        older = bisect_right(whole, summary.measured_at if summary else "", key=lambda point: point.measured_at)
        self._older, self._samples = _by_backend(whole[:older]), _by_backend(whole[older:])
        self._surfaces: dict[tuple[str | None, ...], list[Surface]] = {}
        self._points = points

    @cached_property
    def graph_gap_ms(self) -> float | None:
        """The idle time that a CUDA graph has for each launch; None if no graph was measured."""
        gaps_ms = [(p.graph_ms - p.busy_ms) / max(p.launches, 1) for p in self._points if p.graph_ms and p.samples]
        return max(0.0, median(gaps_ms)) if gaps_ms else None

    def packed(self) -> bytes:
        """The `Summary` of an estimator that was made from whole points."""
        assert not self._summary
        return packed(self._points, self._samples, self._sensitivities)

    @property
    def has_steps(self) -> bool:
        return bool(self._phases)

    def why_not(self, backend: Backend, values: Values) -> str | None:
        if any(self._versions(backend, values, phase) for phase in self._phases):
            return None
        forward = (sample.shape for sample in self._samples_of(backend) if sample.series.phase == FORWARD)
        if any(shape.get(NO_BACKWARD, 0) or gradients_are_views(backend, shape) for shape in forward):
            return None
        if isinstance(backend, versions.Pinned) and (reason := self._why_not_version(backend)):
            return reason
        setting = OPS[backend.op].setting(values)
        setting = f" with {setting!r}" if setting and self._samples_of(backend) else ""
        what = f"its {backend.op}" if OPS[backend.op].variant_of else "it"
        return f"there are no measurements of {what}{setting} on {self.card.name} ({self._way_out(backend)})"

    def _why_not_version(self, backend: versions.Pinned) -> str | None:
        stored = sorted({sample.series.version for sample in self._samples_of(backend)} - {""})
        if not stored or any(versions.suits(backend, version) for version in stored):
            return None
        return (
            f"version {backend.version} has not been measured for {backend.op} on {self.card.name}; the store has "
            f"{listing(stored, 'and')} (install {backend.version} and {self._way_out(backend)})"
        )

    def _way_out(self, backend: Backend) -> str:
        if backend.check_first or backend.imitates or plugins.is_plugin(backend):
            return "run it once on that card"
        if self._mode == "prefill":
            return "run `layersim calibrate` on that card"
        stored = (*self._older, *self._samples, *(self._summary.backends if self._summary else ()))
        measured = {name for op, name in stored if op == backend.op}
        if self._mode == "train" and measured and versions.plain_name(backend.name) not in measured:
            return "try it once on that card; calibration leaves out a backward pass that is refused there or too slow"
        return f"run `layersim calibrate --mode {self._mode}` on that card"

    def surface(self, backend: Backend, values: Values, shapes: Collection[Shape], phase: str = "") -> Surface:
        """Uses the newest library version that needs no extrapolation, or else the one with the most shapes."""
        able = [found for found in self._versions(backend, values, phase) if all(map(found.covers, shapes))]
        if not able:
            frozen = any(shape.frozen for shape in shapes)
            way_out = "run this step once on that card, with the same --freeze" if frozen else self._way_out(backend)
            raise LayersimError(
                f"{OPS[backend.op].family} backend {backend.name} cannot be used: its kernels for "
                f"{next(iter(shapes))} have not been measured on {self.card.name}; {way_out}"
            )
        inside = (found for found in able if all(found.predict(shape).at_measured_sizes for shape in shapes))
        return able[0] if len(able) == 1 else next(inside, max(able, key=lambda found: found.size))

    def surfaces(self, backends: Mapping[Call, Backend], values: Values) -> dict[Call, Surface]:
        """A block's calls of one op share a surface, unless they differ in phase or in their options."""
        sites: dict[tuple[str, object], list[Call]] = {}
        for call, backend in backends.items():
            phase = FORWARD if launches_nothing(call, backend) else call.timed_as.phase
            sites.setdefault((phase, (call.block, call.op, OPS[call.op].case(call.shape))), []).append(call)
        found: dict[Call, Surface] = {}
        for (phase, _), alike in sites.items():
            surface = self.surface(backends[alike[0]], values, {call.shape for call in alike}, phase)
            found |= dict.fromkeys(alike, surface)
        return found

    def step(
        self,
        calls: Sequence[Call],
        choice: Choice,
        values: Values,
        repeats: Callable[[Call], float] = lambda call: 1,
        period_ms: Callable[[float, Sequence[Sequence[KernelRow]]], float] = lambda busy_ms, kernels: 0,
    ) -> StepEstimate:
        """`repeats` gives how often the whole model makes a call.

        `period_ms` gives the time between the starts of two steps, from the GPU's time and each call's kernels.
        """
        counts = {call: n * repeats(call) for call, n in Counter(calls).items()}
        surfaces = self.surfaces({call: find_backend(call.op, choice[call.block, call.op]) for call in counts}, values)
        launching = (call for call in counts if not launches_nothing(call, surfaces[call].backend))
        found = {call: self._predict(surfaces[call], call.shape) for call in launching}
        demand = Demand.of((call.op, call.shape, each.ms, counts[call]) for call, each in found.items())
        period = period_ms(demand.busy_ms, [found[call].nearest.kernels if call in found else () for call in calls])
        throttle, throttle_error = self._load.throttle(demand, period)
        estimates = {call: self.call(surfaces[call], call, values, throttle) for call in counts}
        exposed_ms = sum(n * estimates[c].ms * self._sensitivities.of(c.op, c.shape) for c, n in counts.items())
        clock_mhz = self._sensitivities.full_mhz * math.exp(-throttle)
        return StepEstimate(
            tuple(estimates[c] for c in calls), throttle, clock_mhz or None, exposed_ms * throttle_error
        )

    def throttle_at(self, clock_mhz: float | None) -> float:
        return self._sensitivities.throttle(clock_mhz or 0)

    def _predict(self, surface: Surface, shape: Shape) -> Prediction:
        """Predicts a call's time at the full clock.

        Gates and routings other than the default have few samples. Outside those samples, the default's time is used,
        scaled by how the two differ at the nearest sample.
        """
        found = surface.predict(shape)
        if found.at_measured_sizes or surface.series.values == surface.op.setting(Values()):
            return found
        if not (usual := self._with_default_values(surface, shape)):
            return found
        ratio = surface.predict(found.nearest.shape).ms / usual.predict(found.nearest.shape).ms
        return replace(found, ms=ratio * usual.predict(shape).ms)

    def call(self, surface: Surface, call: Call, values: Values, throttle: float) -> CallEstimate:
        if launches_nothing(call, surface.backend):
            return CallEstimate(0.0, 0.0, "interpolated", (), surface.series, Footprint())
        prediction = self._predict(surface, call.shape)
        nearest, ms = prediction.nearest, prediction.ms
        ms *= math.exp(self._sensitivities.of(call.op, call.shape) * throttle) if throttle else 1
        ms = max(ms, least_work(call, surface.backend, values, self.card).ms)
        memory = (self._reference or self)._with_default_values(surface, call.shape) or surface
        known = call.launches and call.shape != nearest.shape
        more = call.launches / sum(kernel.calls for kernel in nearest.kernels) if known else 1
        return CallEstimate(
            ms=ms,
            error_ms=ms * prediction.error,
            source=prediction.source,
            kernels=tuple(KernelRow(k.name, k.calls * more, k.ms * ms / nearest.ms) for k in nearest.kernels),
            series=nearest.series,
            footprint=memory.footprints.at(call.shape, memory.predict(call.shape).nearest),
        )

    def _with_default_values(self, theirs: Surface, shape: Shape) -> Surface | None:
        """Finds this card's largest surface for the same backend and version, with the default gates and routing."""
        own = self._versions(theirs.backend, Values(), theirs.series.phase)
        alike = (found for found in own if _code(found.series) == _code(theirs.series) and found.covers(shape))
        return max(alike, key=lambda found: found.size, default=None)

    def _samples_of(self, backend: Backend) -> list[Sample]:
        """Returns the samples, oldest first. Projected samples count as older than any that was measured here."""
        key = backend.op, versions.plain_name(backend.name)
        shipped = self._summary.samples(*key) if self._summary else []
        own = [*self._older.get(key, ()), *shipped, *self._samples.get(key, ())]
        if not (other := self._reference):
            return own
        known, op = {(sample.series, sample.shape) for sample in own}, OPS[backend.op]

        def projected(sample: Sample) -> Sample:
            # The cards differ in memory bandwidth, so the difference between their rooflines is added.
            added_ms = op.roofline_ms(sample.shape, self.card) - op.roofline_ms(sample.shape, other.card)
            ms = other._sensitivities.full_clock_ms(sample) + max(0.0, added_ms)
            kernels = tuple(replace(kernel, ms=kernel.ms * ms / sample.ms) for kernel in sample.kernels)
            return replace(sample, ms=ms, kernels=kernels, clock_mhz=0, projected=True)

        return [*(projected(s) for s in other._samples_of(backend) if (s.series, s.shape) not in known), *own]

    def _versions(self, backend: Backend, values: Values, phase: str = "") -> list[Surface]:
        """A surface for each version of the library and the adapter, the most recently measured first.

        Those with projected samples follow, so that they answer only what the card's own samples cannot.
        """
        op = OPS[backend.op]
        setting = op.setting(values) if backend.sensitive else ""
        code = plugins.current_digest(backend)
        key = backend.op, backend.name, setting, phase, code
        if key not in self._surfaces:
            groups: dict[tuple[object, ...], list[Sample]] = {}
            suits = cache(partial(versions.suits, backend))
            kinds: dict[object, tuple[object, ...]] = {}
            for sample in reversed(self._samples_of(backend)):
                series, shape = sample.series, sample.shape
                if series.phase != phase or (setting and series.values != setting):
                    continue
                if suits(series.version) and code in (None, series.code):
                    if not (kind := kinds.get(shape.dims)):
                        kind = kinds[shape.dims] = op.case(shape), *op.sizes(shape)
                    groups.setdefault((_code(series), kind), []).append(sample)
            # An earlier state of a user's own kernel is of no interest.
            newest = next(iter(groups))[0] if groups and plugins.is_plugin(backend) else None
            kept = [samples for kind, samples in groups.items() if newest in (None, kind[0])]
            own = [[sample for sample in samples if not sample.projected] for samples in kept]
            chosen = [*filter(None, own), *(samples for samples in kept if samples[-1].projected)]
            self._surfaces[key] = [Surface(backend, samples, self._sensitivities) for samples in chosen]
        return self._surfaces[key]


def _code(series: Series) -> tuple[str, str, str]:
    return series.library, series.version, series.code


def _by_backend(points: Sequence[MeasuredStep]) -> dict[tuple[str, str], list[Sample]]:
    found: dict[tuple[str, str], list[Sample]] = {}
    for point in points:
        for sample in point.samples:
            found.setdefault((sample.series.op, sample.series.backend), []).append(sample)
    return found


def _understood(point: MeasuredStep) -> MeasuredStep:
    kinds = {(sample.series.op, sample.series.dtype) for sample in point.samples}
    if not (unknown := {(op, dtype) for op, dtype in kinds if op not in OPS or dtype not in DTYPES}):
        return point
    return replace(point, samples=tuple(s for s in point.samples if (s.series.op, s.series.dtype) not in unknown))


@lru_cache(maxsize=16)
def estimator_of(contents: Contents, mode: str = "prefill") -> Estimator:
    assert contents.card
    if isinstance(contents.card, ProjectedCard):
        raise LayersimError(contents.card.no_comparison("the time of a single backend"))
    lent = store.read(REFERENCE_CARD, store.SHIPPED, mode=mode) if contents.card.platform.projected else None
    return Estimator(contents.card, contents.points, mode, estimator_of(lent, mode) if lent else None, contents.summary)
