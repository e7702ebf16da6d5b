"""Read a profiler trace one event at a time, and keep only what sorting its kernels needs."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from sys import intern
from typing import Any, TextIO

from layersim.spec.errors import LayersimError
from layersim.trace.labels import is_label
from layersim.trace.timeline import API, GPU, HOST, Record

CHUNK = 1 << 20
_LONGEST_VALUE = 1 << 26
_SPACE = re.compile(r"\s*")
# The profiler does not escape every name, so control characters are let through.
_DECODE = json.JSONDecoder(strict=False).raw_decode


@dataclass
class Recording:
    gpu: list[Record] = field(default_factory=list)
    api_calls: list[Record] = field(default_factory=list)
    scopes: list[Record] = field(default_factory=list)
    """Operators, labels and modules; `sequence` is autograd's number, where one has it."""
    processes: set[object] = field(default_factory=set)
    """Those that called CUDA."""
    gpu_names: dict[int, str] = field(default_factory=dict)


class _NotATrace(Exception):
    pass


def read_trace(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            binary = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            recording = _read(_Json(io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")))
    except _NotATrace as error:
        raise LayersimError(
            f"{path} is not a PyTorch profiler trace: {error}; give a file from export_chrome_trace"
        ) from None
    except (EOFError, ValueError, RecursionError, zlib.error, gzip.BadGzipFile):
        raise LayersimError(
            f"{path} is truncated or damaged; let the profiler finish writing it, or copy it again"
        ) from None
    except IsADirectoryError:
        raise LayersimError(f"{path} is a folder; give one of the trace files in it") from None
    except OSError as error:
        raise LayersimError(f"cannot read {path}: {error.strerror or error}") from None
    if not any(record["dur"] for record in recording.gpu):
        if any(is_label(scope["name"]) for scope in recording.scopes):
            raise LayersimError(
                f"{path} is of a run on the CPU, and analyze reads GPU time; open it in Perfetto, or trace on a GPU"
            )
        raise LayersimError(f"{path} has no GPU events; profile on a GPU, with ProfilerActivity.CUDA")
    return recording


def _read(text: "_Json") -> Recording:
    if not text.take("{"):
        raise _NotATrace("it is not a JSON object" if text.peek() else "it is empty")
    recording, found = Recording(), False
    for _ in text.members("}"):
        key = text.value()
        text.expect(":")
        if key == "traceEvents" and text.take("["):
            found = True
            for index in text.members("]"):
                try:
                    _keep(text.value(), recording)
                except (KeyError, TypeError, AttributeError, OverflowError):
                    raise _NotATrace(f"event {index} has a missing or malformed field") from None
        elif isinstance(value := text.value(), list) and key == "deviceProperties":
            cards = (card for card in value if isinstance(card, dict) and isinstance(card.get("id"), int))
            recording.gpu_names = {card["id"]: str(card["name"]) for card in cards if "name" in card}
    if not found:
        raise _NotATrace("it has no traceEvents")
    if text.peek():
        raise _NotATrace("more follows the end of its JSON")
    return recording


def _keep(event: Record, recording: Recording) -> None:
    category = event.get("cat")
    is_module = category == "python_function" and event["name"].startswith("nn.Module: ")
    if not (is_module or category in HOST or category in API or category in GPU):
        return
    start, duration, args = event["ts"], event["dur"], event.get("args", {})
    if not isfinite(start + duration) or (duration < 0 and category in GPU):
        raise TypeError
    # Five keys fill the smallest dictionary; with millions of events a sixth costs hundreds of megabytes.
    record = {"name": intern(event["name"]), "ts": start, "dur": duration, "tid": intern(str(event["tid"]))}
    if category in GPU:
        record["args"] = {"correlation": _whole(args.get("correlation")), "device": _whole(args.get("device")) or 0}
        recording.gpu.append(record)
    elif category in API:
        record["args"] = {"correlation": _whole(args.get("correlation"))}
        recording.api_calls.append(record)
        recording.processes.add(event.get("pid"))
    else:
        if (sequence := _whole(args.get("Sequence number"))) is not None:
            record["sequence"] = sequence
        recording.scopes.append(record)


def _whole(value: object) -> int | None:
    if value is None or isinstance(value, int):
        return value
    raise TypeError


class _Json:
    """The punctuation of the two outer levels; the standard decoder reads each value between."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def expect(self, mark: str) -> None:
        if not self.take(mark):
            raise ValueError(mark)

    def members(self, closing: str) -> Iterator[int]:
        """Stops before each member of an open list or object, for the caller to read it."""
        index = 0
        while not self.take(closing):
            if index:
                self.expect(",")
            yield index
            index += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, stop = _DECODE(self._text, self._at)
            except ValueError:
                if len(self._text) - self._at > _LONGEST_VALUE or not self._read_on():
                    raise
            else:
                # A number that the chunk cuts short, as `1.` or `1e-`, still decodes.
                if stop + 2 < len(self._text) or not self._read_on():
                    self._at = stop
                    return value

    def _read_on(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
