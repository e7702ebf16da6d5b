"""Reads back what `--json` printed. The dataclasses are the format, so a new optional field needs no code here."""

import json
import os
from math import isclose
from typing import Any

from pydantic import TypeAdapter, ValidationError

from layersim.spec.errors import LayersimError, listing
from layersim.spec.io.counts import shown
from layersim.spec.io.files import read_json
from layersim.spec.results.answer import SCHEMA
from layersim.spec.results.comparison import Comparison, Tuning
from layersim.spec.results.layouts import LayoutRanking
from layersim.spec.results.step import Result
from layersim.spec.results.sweep import Sweep

Saved = Result | Comparison | Tuning | Sweep | LayoutRanking

_KINDS: dict[str, tuple[str, type[Saved]]] = {
    "run": ("memory_gib", Result),
    "compare": ("variants", Comparison),
    "tune": ("ranking", Tuning),
    "sweep": ("axes", Sweep),
    "plan": ("layouts", LayoutRanking),
}
"""For each command, a key that identifies its JSON, and the class that the JSON is read into."""
_LARGEST_NUMBER = 1e30
_WAY_OUT = f"save one with --json from {listing(_KINDS)}, as in `layersim run MODEL --json > FILE`"


def read_saved(path: str | os.PathLike[str], way_out: str = _WAY_OUT) -> Saved:
    """Unknown keys are ignored, because later versions add keys without a new schema."""
    name = os.path.expanduser(path)
    try:
        data = read_json(name)
    except LayersimError as error:
        raise LayersimError(f"{error}; for a result, {way_out}") from None
    command = _command(data, name, way_out)
    try:
        _check_numbers(data)
        # Strict validation takes lists for tuples only from JSON text.
        saved: Saved = TypeAdapter(_KINDS[command][1]).validate_json(json.dumps(data), strict=True)
        _check_consistency(saved, data)
        return saved
    except ValidationError as failure:
        first = failure.errors()[0]
        cause = f"{_where(first['loc'])}: {first['msg'][0].lower()}{first['msg'][1:]}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise LayersimError(f"{name} is damaged ({cause}); write it again with `layersim {command} --json`")


def read_result(path: str | os.PathLike[str]) -> Result:
    saved = read_saved(path, "save one with `layersim run MODEL --json > FILE`")
    if not isinstance(saved, Result):
        command = next(command for command, (_, kind) in _KINDS.items() if isinstance(saved, kind))
        raise LayersimError(
            f"{path} is from `{command}`, not a single run; report it alone, or give files from `layersim run --json`"
        )
    return saved


def _command(data: Any, name: str, way_out: str) -> str:
    keys = data if isinstance(data, dict) else {}
    if "traceEvents" in keys:
        raise LayersimError(f"{name} is a profiler trace, not a result; read it with `layersim analyze`")
    command = next((command for command, (key, _) in _KINDS.items() if key in keys), None)
    schema, newest = keys.get("schema"), Sweep.schema if command == "sweep" else SCHEMA
    if type(schema) is int and schema > newest:
        raise LayersimError(f"{name} has schema {shown(schema)}, and this version reads {newest}; upgrade layersim")
    if command is None or type(schema) is not int or schema < 1:
        raise LayersimError(f"{name} is not a result that can be reported; {way_out}")
    return command


def _check_numbers(data: Any, place: tuple[int | str, ...] = ()) -> None:
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            _check_numbers(item, (*place, key))
    elif isinstance(data, int | float) and not abs(data) < _LARGEST_NUMBER:
        raise ValueError(f"{_where(place)}: {shown(data)} is out of range")


def _where(place: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".") or "the file"


def _check_consistency(saved: Saved, data: Any) -> None:
    """Checks the rules that the reports rely on and that the types cannot express."""
    if isinstance(saved, Result):
        _check_result(saved, data)
    elif isinstance(saved, Comparison):
        if not any(variant.result for variant in saved.variants):
            raise ValueError("no variant has a result")
        for variant, entry in zip(saved.variants, data["variants"], strict=True):
            if variant.result:
                _check_result(variant.result, entry["result"])
                if not variant.speedup or variant.speedup < 0:
                    raise ValueError(f"variant {shown(variant.name)} has no speedup")
    elif isinstance(saved, Tuning):
        _check_consistency(saved.comparison, data["comparison"])
        for ranking in saved.ranking:
            if len(ranking.times) > 1 and ranking.fastest not in (time.backend for time in ranking.times):
                raise ValueError(f"the fastest backend of {shown(ranking.op)} has no time")
    elif isinstance(saved, LayoutRanking):
        _check_ranking(saved)
    else:
        _check_sweep(saved)


def _check_ranking(ranking: LayoutRanking) -> None:
    if not ranking.layouts:
        raise ValueError("a plan needs layouts")
    kinds = {"gpu": str, "dtype": str, "tp": int, "dp": int}
    optional = {"pp": int, "concurrency": int, "batch": int, "accumulate": int, "checkpoint": bool, "what_if": dict}
    optional |= {"cp": int, "expert_ranks": int, "all2all": str}
    for index, layout in enumerate(ranking.layouts):
        needed = {*kinds, *["concurrency"] * (layout.meets and ranking.mode == "serve"), *layout.options}
        for name, kind in (kinds | optional).items():
            if name in needed and type(layout.options.get(name)) is not kind:
                raise ValueError(f"layouts[{index}].options has no valid {name}")


def _check_sweep(sweep: Sweep) -> None:
    if not sweep.rows or not sweep.axes or sweep.x not in (None, *sweep.axes):
        raise ValueError("a sweep needs rows and axes, and x must be one of the axes")
    for index, row in enumerate(sweep.rows):
        if set(sweep.axes) != set(row.labels):
            raise ValueError(f"rows[{index}].labels must name the axes {listing(sweep.axes, 'and')}")
        if (row.ms or 0) < 0:
            raise ValueError(f"rows[{index}].ms is negative")


def _check_result(result: Result, data: Any) -> None:
    if not result.seqlens or min(result.seqlens) < 1:
        raise ValueError("seqlens must hold lengths of 1 or more")
    if result.tp < 1 or result.dp < 1:
        raise ValueError("tp and dp must be 1 or more")
    if result.cp < 1 or result.expert_ranks < 1:
        raise ValueError("cp and expert_ranks must be 1 or more")
    if any(row.ms < 0 for row in result.ops) or result.total_ms < 1 / _LARGEST_NUMBER:
        raise ValueError("ops must hold times, none of them negative")
    if not 0 <= result.prefix < min(result.seqlens) or any(row.overlapped_ms < 0 for row in result.ops):
        raise ValueError("prefix must be shorter than every sequence, and neither it nor overlapped_ms negative")
    if result.decode and result.decode.drafts.accepted < 1:
        raise ValueError("decode.drafts.accepted must be 1 or more")
    if (served := result.serving) and min(served.duration_ms, served.output_tokens, served.output_tokens_per_s) <= 0:
        raise ValueError("serving must hold a duration, output tokens and their rate, each above 0")
    total_ms = data.get("total_ms")
    if not isinstance(total_ms, int | float) or not isclose(result.total_ms, total_ms, rel_tol=1e-3):
        raise ValueError(f"ops add up to {result.total_ms:g} ms, but total_ms is {shown(total_ms)}")
