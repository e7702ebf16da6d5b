import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from layersim import LayersimError
from layersim.trace import json_stream
from layersim.trace.reading import read_trace

VLLM = Path(__file__).parents[1] / "data" / "vllm-prefill.pt.trace.json.gz"
KERNEL = {"cat": "kernel", "name": 'k"]},', "tid": 7, "ts": 1.5, "dur": 2e3, "args": {"correlation": 1}}
SMALL = json.dumps({"version": 1.25e-7, "traceEvents": [KERNEL, KERNEL], "last": 10}, indent=1)


def written(tmp_path, content):
    path = tmp_path / "trace.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_plain_and_gzip_agree_whatever_the_file_is_called(tmp_path):
    assert read_trace(written(tmp_path, gzip.decompress(VLLM.read_bytes()))) == read_trace(VLLM)
    assert len(read_trace(written(tmp_path, VLLM.read_bytes())).gpu) == 679


def test_a_chunk_may_end_anywhere(tmp_path, monkeypatch):
    path = written(tmp_path, SMALL)
    whole = read_trace(path)
    for size in range(1, len(SMALL)):
        monkeypatch.setattr(json_stream, "CHUNK", size)
        assert read_trace(path) == whole


def unescaped(name, layout="\n"):
    """A trace as the profiler writes it, with `name` pasted into an annotation, an argument and the header."""
    fields = f'"ph": "X", "cat": "user_annotation", "name": "{name}",{layout}"pid": 1, "tid": 1, "ts": 0, "dur": 9'
    args = r'"args": {"Call stack": "C:\Users\me.py", "Concrete Inputs": ["say "hi" there", ""], "GB/s": inf}'
    events = f"[{{{fields}, {args}}},{layout}{json.dumps(KERNEL)}]"
    return f'{{"note": "a "b" c", "traceEvents": {events}, "traceName": "C:\\Users\\"}}'


@pytest.mark.parametrize("layout", ["\n    ", " "])
@pytest.mark.parametrize(
    "name",
    ['{"a": "b", "name": "d"}(3): step', r"project\models\layer.py(12): forward", "folder\\", 'say "hi"', 'a\n"'],
)
def test_names_that_the_profiler_did_not_escape_are_read(tmp_path, monkeypatch, name, layout):
    path = written(tmp_path, unescaped(name, layout))
    for size in (*range(1, 60), 1000):
        monkeypatch.setattr(json_stream, "CHUNK", size)
        recording = read_trace(path)
        assert [(scope["name"], scope["dur"]) for scope in recording.scopes] == [(name, 9)]
        assert [(record["name"], record["dur"]) for record in recording.gpu] == [(KERNEL["name"], KERNEL["dur"])]


def test_a_damaged_event_does_not_swallow_the_next(tmp_path):
    event = json.dumps({"ph": "X", **KERNEL, "name": "gemm"})
    for cut in range(1, len(event)):
        with pytest.raises(LayersimError, match="damaged"):
            read_trace(written(tmp_path, f'{{"traceEvents": [{event[:cut]}, {event}, {event}]}}'))


def test_every_truncation_is_refused(tmp_path):
    packed = gzip.compress(SMALL.encode())
    texts = [text[:n] for text in (SMALL, unescaped('{"a": "b"}(3): step')) for n in range(1, len(text))]
    for cut in texts + [packed[:n] for n in range(2, len(packed))]:
        with pytest.raises(LayersimError, match="truncated"):
            read_trace(written(tmp_path, cut))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("[1, 2]", "not a JSON object"),
        (b"\x00\xff", "not a JSON object"),
        ('{"ops": []}', "no traceEvents"),
        (SMALL + SMALL, "more follows"),
        ('{"traceEvents": [1]}', "event 0"),
        (json.dumps({"traceEvents": [KERNEL, KERNEL | {"dur": "2"}]}), "event 1"),
        (json.dumps({"traceEvents": [KERNEL | {"dur": float("nan")}]}), "event 0"),
        (json.dumps({"traceEvents": [KERNEL | {"cat": "cpu_op"}]}), "no GPU events"),
        (json.dumps({"traceEvents": [KERNEL | {"cat": "cpu_op", "name": "layersim:moe/norm"}]}), "run on the CPU"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    with pytest.raises(LayersimError, match=message):
        read_trace(written(tmp_path, content))


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(LayersimError, match="No such file"):
        read_trace(tmp_path / "absent.json")
    with pytest.raises(LayersimError, match="is a folder"):
        read_trace(tmp_path)


def test_memory_stays_below_the_size_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK", 1 << 16)
    frame = {"cat": "python_function", "name": "model.py(1): forward", "ts": 1, "dur": 1, "args": {"a": "b" * 500}}
    path = written(tmp_path, json.dumps({"traceEvents": [KERNEL, *[frame] * 9] * 1000}))
    tracemalloc.start()
    try:
        assert len(read_trace(path).gpu) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
