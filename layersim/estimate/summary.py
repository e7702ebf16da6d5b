"""A digest of one card's shipped steps in one mode, from which an estimate reads only what it needs.

It is a zip archive of store files, each with one further line of JSON in front. `steps` has the steps with their totals
and few samples. Each other member has one backend's samples, with those of one series and shape merged.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cache
from io import BytesIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from layersim.estimate import store_format
from layersim.estimate.load import Sensitivities, demand_of
from layersim.estimate.records import MeasuredStep, Sample, Totals
from layersim.estimate.surface import merged_time
from layersim.spec.cards import Card

SUFFIX = ".summary.zip"
_STEPS = "steps"


class Summary:
    def __init__(self, data: bytes) -> None:
        self._archive = ZipFile(BytesIO(data))
        index, self.card, steps = self._member(_STEPS)
        self.steps = [replace(step, totals=Totals(*own)) for step, own in zip(steps, index["totals"], strict=True)]
        self.measured_at = max(step.measured_at for step in steps)
        self.phases: set[str] = set(index["phases"])
        self.backends = {(op, backend): str(at) for at, (op, backend) in enumerate(index["backends"])}
        self.samples = cache(self._samples)

    def _samples(self, op: str, backend: str) -> list[Sample]:
        """The oldest come first."""
        if (op, backend) not in self.backends:
            return []
        trusts, _, (holder,) = self._member(self.backends[op, backend])
        for sample, trust in zip(holder.samples, trusts, strict=True):
            sample.trust = trust
        return list(holder.samples)

    def _member(self, name: str) -> tuple[Any, Card, list[MeasuredStep]]:
        first, _, text = self._archive.read(name).decode().partition("\n")
        return json.loads(first), *store_format.loads(text, trusted=True)


def packed(
    steps: Sequence[MeasuredStep], samples: Mapping[tuple[str, str], Sequence[Sample]], sensitivities: Sensitivities
) -> bytes:
    """`samples` has those of `steps` by op and backend, oldest first."""
    with ZipFile(data := BytesIO(), "w") as archive:

        def add(name: str, first: object, points: Iterable[MeasuredStep]) -> None:
            text = f"{json.dumps(first)}\n{store_format.dumps(sensitivities.card, points)}"
            archive.writestr(ZipInfo(name), text, ZIP_DEFLATED, 9)

        totals = [(step.busy_ms, step.launches, *astuple(demand_of(step, sensitivities))) for step in steps]
        index = {
            "totals": [
                [_rounded(busy), _rounded(launches), list(map(_rounded, rest))] for busy, launches, *rest in totals
            ],
            "phases": sorted({sample.series.phase for step in steps for sample in step.samples}),
            "backends": list(samples),
        }
        add(_STEPS, index, map(_for_clock, steps))
        for at, own in enumerate(samples.values()):
            merged = _merged(own, sensitivities)
            add(str(at), [sample.trust for sample in merged], [replace(steps[0], samples=merged)])
    return data.getvalue()


def _for_clock(step: MeasuredStep) -> MeasuredStep:
    """The first sample tells a step's mode and clock, and the rested ones show how ops follow the clock."""
    return replace(step, samples=(*step.samples[:1], *(sample for sample in step.samples[1:] if sample.rested_ms)))


def _merged(samples: Sequence[Sample], sensitivities: Sensitivities) -> tuple[Sample, ...]:
    """As a `Surface` does, this takes the kernels from the oldest sample, and the memory from the newest."""
    groups: dict[object, list[Sample]] = {}
    for sample in reversed(samples):
        groups.setdefault((sample.series, sample.shape), []).append(sample)

    def one(alike: list[Sample]) -> Sample:
        (ms, noise), oldest = merged_time(alike, sensitivities), alike[-1]
        kernels = tuple(replace(kernel, ms=kernel.ms * ms / oldest.ms) for kernel in oldest.kernels)
        times: dict[str, Any] = {"ms": ms, "clock_mhz": 0, "rested_ms": None, "trust": _rounded(1 / noise)}
        return replace(alike[0], kernels=kernels, keeps=oldest.keeps, calls=0, **times)

    return tuple(map(one, reversed(groups.values())))


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")
