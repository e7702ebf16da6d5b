import gzip
import json
from pathlib import Path

import pytest

from layersim.trace.labels import op_label, step_label

RECORDED = Path(__file__).parents[1] / "data" / "vllm-prefill.pt.trace.json.gz"
# vLLM's operators that the recorded trace gets labels around.
LABELLED = {
    "aten::mm": ("mlp", "linear"),
    "vllm::qwen_gdn_attention_core": ("gdn", "gdn"),
    "vllm::unified_attention_with_output": ("attention", "attention"),
}


class Builder:
    """A small trace, written record by record. Times are in microseconds."""

    def __init__(self):
        self.records = []
        self.trace = {"schemaVersion": 1, "traceEvents": self.records}

    def add(self, cat, name, ts, dur, pid=7, tid=7, **args):
        self.records.append(
            {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}
        )

    def step(self, name, ts, dur):
        self.add("user_annotation", step_label(name), ts, dur)

    def op(self, block, op, ts, dur):
        self.add("user_annotation", op_label(block, op), ts, dur)

    def launch(self, ts, api="cudaLaunchKernel", tid=7, dur=1):
        number = len(self.records) + 1
        cat = "cuda_runtime" if api.startswith("cuda") else "cuda_driver"
        self.add(cat, api, ts, dur, tid=tid, correlation=number)
        return number

    def gpu(self, name, ts, dur, number, cat="kernel"):
        self.add(cat, name, ts, dur, pid=0, tid=13, correlation=number, stream=13, device=0)

    def kernel(self, name, launched, ts, dur, **launch):
        self.gpu(name, ts, dur, self.launch(launched, **launch))


@pytest.fixture
def made():
    return Builder()


@pytest.fixture
def recorded():
    return json.loads(gzip.decompress(RECORDED.read_bytes()))


@pytest.fixture
def labelled(recorded):
    """The recorded trace as one step, with our labels around some operators."""
    records = recorded["traceEvents"]
    host = [r for r in records if r.get("cat") in ("cpu_op", "cuda_runtime", "cuda_driver")]

    def label(name, start, stop):
        where = {"pid": host[0]["pid"], "tid": host[0]["tid"], "ts": start, "dur": stop - start}
        records.append({"ph": "X", "cat": "user_annotation", "name": name, **where, "args": {}})

    label(step_label("timed"), min(r["ts"] for r in host) - 1, max(r["ts"] + r["dur"] for r in host) + 1)
    for r in host:
        if r["name"] in LABELLED:
            label(op_label(*LABELLED[r["name"]]), r["ts"] - 0.01, r["ts"] + r["dur"] + 0.01)
        elif r["name"] == "cuLaunchKernelEx" and "External id" not in r["args"]:
            # Triton called from Python: there is no operator between the label and the launch.
            label(op_label("cache", "bare_triton"), r["ts"] - 0.01, r["ts"] + r["dur"] + 0.01)
    return recorded


@pytest.fixture
def expected(labelled):
    """The GPU records under each op label, by brute force."""
    records = labelled["traceEvents"]
    gpu = {r["args"]["correlation"]: r for r in records if r.get("pid") == 0 and r["ph"] == "X"}
    calls = [r for r in records if r.get("cat") in ("cuda_runtime", "cuda_driver")]
    found = {}
    for label in records:
        if label["name"].startswith("layersim:"):
            inside = [c for c in calls if label["ts"] <= c["ts"] <= label["ts"] + label["dur"]]
            numbers = [call["args"]["correlation"] for call in inside]
            found.setdefault(label["name"], []).extend(gpu[n] for n in numbers if n in gpu)
    return found
