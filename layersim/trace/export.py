"""Write one trace that Perfetto, torch-tb-profiler and HolisticTraceAnalysis (HTA) all read."""

import gzip
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from math import ceil, floor, inf
from pathlib import Path

from layersim.spec.errors import LayersimError
from layersim.spec.io.folders import make_writable
from layersim.trace.labels import is_label
from layersim.trace.timeline import (
    GPU,
    HOST,
    Record,
    StepRecords,
    StepWindows,
    Trace,
    correlation,
    enclosing,
    end,
    in_order,
    split_steps,
)

NANOSECOND = 1e-3
_EXTERNAL_ID = "External id"
_NUMBERED = re.compile(r"\.(\d+)\.pt\.trace\.json(?:\.gz)?$")


def check_folder(folder: Path) -> None:
    """Make `folder` and check that it is writable, so that a bad `--trace` fails before anything is measured."""
    with _reporting_failure(folder):
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError("it is a file")
        make_writable(folder)


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds traces, because under torchrun each trace's number must be its rank."""
    check_folder(folder)
    with _reporting_failure(folder):
        if _numbers_in(folder):
            raise LayersimError(
                f"{folder} already holds traces, which tools would take for ranks of this run; "
                "give --trace a new folder"
            )


def write_trace(trace: Trace, folder: Path, worker: str, place: tuple[int, int] | None = None) -> Path:
    """Write the labelled steps to `folder/<worker>.<n>.pt.trace.json.gz`, with the folder's first free n.

    HTA reads a whole folder and keeps one file for each rank, so n is also the rank: a second run into the
    same folder is rank 1 there, and another worker or span in TensorBoard. A real rank's `place` is its n
    and the number of ranks.
    """
    records = _labelled_work(trace)
    header = {key: value for key, value in trace.items() if key not in ("distributedInfo", "traceEvents")}
    stem = re.sub(r"[^\w.+=-]+", "_", worker, flags=re.ASCII).strip("._")[:150] or "layersim"
    check_folder(folder)
    with _reporting_failure(folder), _reserve_number(folder, place[0] if place else 0) as (number, partial):
        path = folder / f"{stem}.{number}.pt.trace.json.gz"
        # HTA takes the first match of `"rank": N` in the text, and needs the space.
        ranks = {"rank": number, **({"world_size": place[1]} if place else {})}
        document = {"distributedInfo": ranks, **header, "traceName": path.name}
        text = json.dumps({**document, "traceEvents": records})
        partial.write_bytes(gzip.compress(text.encode(), compresslevel=6))
        partial.rename(path)
    return path


def _labelled_work(trace: Trace) -> list[Record]:
    steps = split_steps(trace)
    if not steps:
        raise LayersimError("the trace holds no labelled step, so there is nothing to write")
    on_host = StepWindows.on_host(steps)
    on_gpu = StepWindows.on_gpu(steps)
    ran = {correlation(record) for step in steps for record in step.gpu}

    metadata, scopes, extras = [], [], []
    for record in trace["traceEvents"]:
        category = record.get("cat")
        if record.get("ph") == "M":
            metadata.append(record)
        elif category in HOST:
            # HTA drops the last of several profiler steps, and our own labels already mark the steps.
            if on_host.at(record["ts"]) and not record["name"].startswith("ProfilerStep#"):
                scopes.append(record)
        elif category == "ac2g":
            if record["id"] in ran:
                extras.append(record)  # Perfetto's arrow from a launch to its kernel.
        elif category == "gpu_user_annotation":
            # These show our labels on the GPU's lane. They overhang their kernels a little.
            if is_label(record["name"]) and on_gpu.at(record["ts"] + record["dur"] / 2):
                extras.append(record)
        elif category == "fwdbwd" and on_host.at(record["ts"]):
            extras.append(record)
    return metadata + _without_overlaps(_linked(in_order(scopes), steps) + extras)


def _without_overlaps(records: list[Record]) -> list[Record]:
    """Perfetto drops a kernel that starts before the last on its stream has ended, as a dependent launch does.

    It starts at that end instead, which is how its time is attributed, and the arrow to it moves with it.
    """
    busy_until: dict[object, float] = {}
    starts: dict[int, float] = {}
    arrows: dict[object, float] = {}
    for record in in_order(record for record in records if record.get("cat") in GPU):
        stream = record.get("pid"), record.get("tid")
        last = busy_until.get(stream, -inf)
        if record["ts"] < last < end(record):
            starts[id(record)] = arrows[correlation(record), record["ts"]] = round(last + NANOSECOND, 3)
        busy_until[stream] = max(last, end(record))

    def moved(record: Record) -> Record:
        if start := starts.get(id(record)):
            return {**record, "ts": start, "dur": max(0.0, round(end(record) - start, 3))}
        start = arrows.get((record["id"], record["ts"])) if record.get("cat") == "ac2g" else None
        return {**record, "ts": start} if start else record

    return list(map(moved, records))


def _linked(scopes: list[Record], steps: list[StepRecords]) -> list[Record]:
    """Host scopes, CUDA calls and GPU events, spelled and linked as torch-tb-profiler needs them.

    It knows only the categories `cpu_op` and `runtime`, and finds a launch's operator by external id, which
    a kernel launched straight under a label (Triton, CuTe) lacks. HTA links by correlation and name, so it
    reads these too, whereas a second copy of each launch would count twice in its launch statistics.
    """
    ran = {correlation(record) for step in steps for record in step.gpu}
    kept = (scope for scope in scopes if is_label(scope["name"]) or not _too_brief(scope))
    operators = [_retagged(scope, "cpu_op", number) for number, scope in enumerate(kept, start=1)]
    calls = [c for step in steps for c in step.api_calls if correlation(c) in ran or not _too_brief(c)]
    owners = [scope["args"][_EXTERNAL_ID] if scope else 0 for scope in enclosing(operators, calls)]
    owner_of = dict(zip(map(correlation, calls), owners, strict=True))
    return [
        *operators,
        *(_retagged(call, "runtime", owner) for call, owner in zip(calls, owners, strict=True)),
        *(_retagged(r, r["cat"], owner_of.get(correlation(r), 0)) for step in steps for r in step.gpu),
    ]


def _too_brief(record: Record) -> bool:
    """HTA rounds inwards to whole microseconds, and a negative duration breaks its call stacks."""
    return floor(end(record)) < ceil(record["ts"])


def _retagged(record: Record, category: str, external_id: int) -> Record:
    return {**record, "cat": category, "args": {**record.get("args", {}), _EXTERNAL_ID: external_id}}


@contextmanager
def _reserve_number(folder: Path, first: int) -> Iterator[tuple[int, Path]]:
    """Yields a number that no trace in `folder` has, and a scratch file that reserves it against other processes."""
    for number in count(first):
        if number in _numbers_in(folder):
            continue
        partial = folder / f".layersim-{number}.partial"
        try:
            partial.touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            # Another process may have finished with this number since the first look.
            if number not in _numbers_in(folder):
                yield number, partial
                return
        finally:
            partial.unlink(missing_ok=True)


def _numbers_in(folder: Path) -> set[int]:
    return {int(match[1]) for path in folder.iterdir() if (match := _NUMBERED.search(path.name))}


@contextmanager
def _reporting_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LayersimError(
            f"cannot write a trace to {folder}: {error.strerror or error}; give --trace a writable folder"
        ) from error
