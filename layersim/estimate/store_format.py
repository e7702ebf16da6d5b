"""The text of a store file: JSON with one point to a line. docs/reference/estimates.md describes it."""

import json
import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import asdict, astuple, replace
from functools import cache
from itertools import chain, groupby
from typing import Any

from layersim.estimate.records import SHARE_UNITS, MeasuredStep, Sample, Series, StoredKernels
from layersim.spec.calls import Shape
from layersim.spec.cards import Card
from layersim.spec.merged_ops import MERGED
from layersim.spec.request.workload import MAX_SEQUENCES

SCHEMA = 1
NAME_CHARACTERS = 200
OPTIONAL = "graph_ms", "by_turns", "usual_clock_mhz", "totals"
DIGESTED_LIBRARIES = (
    *("torch", "vllm", "fla-core", "flash-qla", "flashinfer-python", "flash-attn", "flash-attn-3", "flash-attn-4"),
    *("sglang-kernel", "sgl-kernel", "liger-kernel", "mamba-ssm"),
)


class _Table(dict[Any, int]):
    def number(self, entry: Hashable) -> int:
        return self.setdefault(entry, len(self))


def dumps(card: Card, points: Iterable[MeasuredStep]) -> str:
    series, dims, workloads, names, kernels = (_Table() for _ in range(5))

    def sample_row(sample: Sample) -> list[Any]:
        shape = sample.shape
        launched = tuple((names.number(k.name[:NAME_CHARACTERS]), _short(k.calls)) for k in sample.kernels)
        row = [
            series.number(astuple(sample.series)[: None if sample.series.phase else -1]),
            dims.number(shape.dims),
            workloads.number((shape.tokens, _runs(shape.lengths), _runs(shape.prefixes))),
            _short(sample.ms * 1e3),
            round(sample.clock_mhz),
            sample.calls,
            sample.scratch_bytes >> 20,
            kernels.number(launched),
            [round(kernel.ms / sample.ms * SHARE_UNITS) for kernel in sample.kernels[1:]],
        ]
        row += [_short(sample.rested_ms * 1e3)] if sample.rested_ms else []
        return [*row, [sample.scratch_bytes, sample.saved_bytes, sample.keeps]] if sample.series.phase else row

    rows = [
        {
            **{
                name: _short(v) if isinstance(v, float) else v
                for name, v in vars(point).items()
                if v or name not in OPTIONAL
            },
            "samples": list(map(sample_row, point.samples)),
        }
        for point in points
    ]
    tables = {
        "series": series,
        "dims": map(dict, dims),
        "workloads": workloads,
        "names": names,
        "kernels": kernels,
        "points": rows,
    }
    parts = [f'{{"schema":{SCHEMA}', f'"card":{_compact(asdict(card))}']
    parts += [f'"{name}":[\n' + ",\n".join(map(_compact, table)) + "\n]" for name, table in tables.items()]
    return ",\n".join(parts) + "}\n"


def loads(text: str, trusted: bool = False) -> tuple[Card, list[MeasuredStep]]:
    """Raises ValueError, saying what is wrong, unless the whole file is sound.

    The samples of a `trusted` file are not checked, and their kernels are left until they are needed.
    """
    try:
        data = json.loads(text)
        if data["schema"] != SCHEMA:
            raise ValueError(f"it has schema {data['schema']!r}, and this version reads {SCHEMA}")
        return _card(data["card"]), _points(data, trusted)
    except (KeyError, IndexError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not laid out as a store file ({type(error).__name__}: {error})") from None


def _card(data: dict[str, Any]) -> Card:
    card = Card(**data)
    _texts(card.key, card.name)
    _positive(card.generation, card.memory_bytes, card.peak_flops, card.peak_bytes)
    return card


def _points(data: dict[str, Any], trusted: bool) -> list[MeasuredStep]:
    series = [_migrated(Series(*_texts(*entry))) for entry in data["series"]]
    dims = [tuple((name, _count(size)) for name, size in entry.items()) for entry in data["dims"]]
    workloads = [(_count(_positive(n)), _expanded(a), _expanded(b)) for n, a, b in data["workloads"]]
    names = _texts(*data["names"])
    kernels = [[(names[name], _positive(calls)) for name, calls in entry] for entry in data["kernels"]]
    shape = cache(lambda of_dims, workload: Shape(dims[of_dims], *workloads[workload]))

    def sample(row: list[Any]) -> Sample:
        of_series, of_dims, workload, us, clock_mhz, calls, scratch_mib, launched, later, *rested_us = row
        own, ms = series[of_series], us / 1e3
        scratch, saved, keeps = rested_us.pop() if own.phase else (scratch_mib << 20, 0, 0)
        rows = StoredKernels(kernels[launched], later, ms)
        if not trusted:
            _positive(us, *rested_us)
            for number in (scratch_mib, scratch, saved, keeps, clock_mhz, calls):
                _count(number)
        found = Sample(
            own,
            shape(of_dims, workload),
            ms,
            rows if trusted else rows.rows,
            scratch,
            clock_mhz,
            calls,
            rested_us[0] / 1e3 if rested_us else None,
            saved,
            keeps,
        )
        return _under_current_op(found) if own.op in MERGED else found

    points = [
        MeasuredStep(**{**point, "samples": tuple(map(sample, point["samples"]))}, totals=None)
        for point in data["points"]
    ]
    for point in points:
        _texts(point.subject, point.measured_at)
        _positive(point.wall_ms, point.clock_mhz or 1, point.rested_clock_mhz or 1, point.graph_ms or 1)
        _positive(point.usual_clock_mhz or 1)
    return points


def _migrated(series: Series) -> Series:
    """Version 0.1 wrote a digest of a library's adapter, followed by `.REVISION` if that was above 0."""
    found = re.fullmatch(r"[0-9a-f]{8}(?:\.(\d+))?", series.code)
    return replace(series, code=f"r{found[1] or 0}") if found and series.library in DIGESTED_LIBRARIES else series


def _under_current_op(sample: Sample) -> Sample:
    merged, dims = MERGED[sample.series.op], dict(sample.shape.dims)
    return replace(
        sample,
        series=replace(sample.series, op=merged.op),
        shape=replace(sample.shape, dims=tuple(merged.dims(dims).items())),
        keeps=merged.keeps(sample.keeps, dims),
    )


def _positive(*numbers: Any) -> Any:
    """Returns the first."""
    for number in numbers:
        if not 0 < number < math.inf:
            raise ValueError(f"it holds {number!r} where a number above 0 belongs")
    return numbers[0]


def _count(number: Any) -> int:
    if type(number) is not int or number < 0:
        raise ValueError(f"it holds {number!r} where a count belongs")
    return number


def _texts(*values: Any) -> tuple[str, ...]:
    if not all(isinstance(value, str) for value in values):
        raise ValueError("it holds something else where a name belongs")
    return values


def _runs(values: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple((len(list(run)), value) for value, run in groupby(values))


def _expanded(runs: list[list[int]]) -> tuple[int, ...]:
    if sum(_count(count) for count, _ in runs) > MAX_SEQUENCES:
        raise ValueError("it holds a batch of too many sequences")
    return tuple(chain.from_iterable((_count(value),) * count for count, value in runs))


def _short(number: float) -> float:
    """Four significant digits, which is more than a time repeats to."""
    rounded = float(f"{number:.4g}")
    return int(rounded) if rounded.is_integer() else rounded


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
