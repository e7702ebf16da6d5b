"""Read a profiler trace one event at a time, and keep only what sorting its kernels needs."""

import gzip
import io
import zlib
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from sys import intern

from layersim.spec.errors import LayersimError
from layersim.trace.json_stream import JsonStream
from layersim.trace.labels import is_label
from layersim.trace.timeline import API, GPU, HOST, Record

_CATEGORIES = {
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Runtime": "runtime",
    "Operator": "cpu_op",
}
"""Older profilers use these category names."""
_ACCUMULATE = "torch::autograd::AccumulateGrad"


@dataclass
class Recording:
    gpu: list[Record] = field(default_factory=list)
    api_calls: list[Record] = field(default_factory=list)
    scopes: list[Record] = field(default_factory=list)
    """Operators, labels and modules; `sequence` is autograd's number, and `is_node` marks autograd's nodes."""
    processes: set[object] = field(default_factory=set)
    """The processes that called CUDA."""
    gpu_names: dict[int, str] = field(default_factory=dict)

    def gpu_name(self, device: int) -> str | None:
        """ROCm's events and its device list number the GPUs differently, so a name that all GPUs share is used."""
        names = set(self.gpu_names.values())
        return names.pop() if len(names) == 1 else self.gpu_names.get(device)


class _NotATrace(Exception):
    pass


def read_trace(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            binary = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            recording = _read(JsonStream(io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")))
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


def _read(text: JsonStream) -> Recording:
    if not text.take("{"):
        raise _NotATrace("it is not a JSON object" if text.peek() else "it is empty")
    recording, found = Recording(), False
    for key in text.fields():
        if key == "traceEvents" and text.take("["):
            found = True
            for index in text.members("]"):
                try:
                    _keep(text.value(is_event=True), recording)
                except (KeyError, TypeError, AttributeError, OverflowError):
                    raise _NotATrace(f"event {index} has a missing or malformed field") from None
        elif isinstance(value := text.value(), list) and key == "deviceProperties":
            cards = (card for card in value if isinstance(card, dict) and isinstance(card.get("id"), int))
            recording.gpu_names = {card["id"]: str(card["name"]) for card in cards if card.get("name")}
    if not found:
        raise _NotATrace("it has no traceEvents")
    if text.peek():
        raise _NotATrace("more follows the end of its JSON")
    return recording


def _keep(event: Record, recording: Recording) -> None:
    spelt = event.get("cat", "")
    category = _CATEGORIES.get(spelt, spelt)
    is_module = category == "python_function" and event["name"].startswith("nn.Module: ")
    if not (is_module or category in HOST or category in API or category in GPU):
        return
    start, duration, args = event["ts"], event["dur"], event.get("args", {})
    if not isfinite(start + duration) or (duration < 0 and category in GPU):
        raise TypeError
    # Five keys fill the smallest dictionary; with millions of events a sixth costs hundreds of megabytes.
    record = {"name": intern(event["name"]), "ts": start, "dur": duration, "tid": intern(str(event["tid"]))}
    if category in GPU:
        record["args"] = {
            "correlation": _int(args.get("correlation")),
            "device": _int(args.get("device")) or 0,
        }
        recording.gpu.append(record)
    elif category in API:
        record["args"] = {"correlation": _int(args.get("correlation"))}
        recording.api_calls.append(record)
        recording.processes.add(event.get("pid"))
    else:
        if (sequence := _int(args.get("Sequence number"))) is not None:
            record["sequence"] = sequence
        if args.get("Fwd thread id") or record["name"] == _ACCUMULATE:
            record["is_node"] = True
        recording.scopes.append(record)


def _int(value: object) -> int | None:
    if value is None or isinstance(value, int):
        return value
    raise TypeError
