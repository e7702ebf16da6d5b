"""A real export of `layersim run qwen35-122b --tp 4` on an H200."""

import gzip
import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from hta.trace_analysis import TraceAnalysis
from torch_tb_profiler.profiler.data import RunProfileData

from layersim.trace.attribute import attribute
from layersim.trace.export import write_trace
from layersim.trace.labels import op_label
from tests.trace.busy import busy_ms

pytestmark = pytest.mark.filterwarnings("ignore:The (copy|inplace) keyword")

EXPORT = Path(__file__).parents[1] / "data" / "qwen35-122b-tp4.0.pt.trace.json.gz"
GDN = ("linear", "linear", "conv", "gdn_inputs", "state_load", "gdn", "state_store", "gated_norm", "linear", "norm")
ATTENTION = ("linear", "rotary", "kv_cache", "attention", "attention_gate", "linear", "norm")
MOE = ("linear", "linear", "swiglu", "linear", "linear", "route", "moe", "moe_sum", "norm")
BLOCKS = [
    ("embedding", ("embedding", "norm")),
    *[("gdn", GDN), ("moe", MOE)] * 3,
    ("attention", ATTENTION),
    ("moe", MOE),
    ("head", ("last_tokens", "linear")),
]


@pytest.fixture(scope="module")
def trace():
    return json.loads(gzip.decompress(EXPORT.read_bytes()))


@pytest.fixture(scope="module")
def steps(trace):
    return attribute(trace, "cuda")


@pytest.fixture(scope="module")
def gpu(trace):
    return [r for r in trace["traceEvents"] if r.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]


def op_ms(steps, op):
    return sum(event.ms for step in steps for span in step.spans if span.op == op for event in span.events)


def test_every_op_is_there_in_order_and_nothing_is_left_over(steps, gpu):
    assert len(steps) == 2
    for step in steps:
        assert [(span.block, span.op) for span in step.spans] == [(block, op) for block, ops in BLOCKS for op in ops]
        assert all(span.events for span in step.spans)
        assert step.unattributed == ()
    assert sum(len(span.events) for step in steps for span in step.spans) == len(gpu) == 326


@pytest.mark.parametrize(
    ("kernel", "op", "per_step"),
    [
        ("CPDeltaRulePrefillSm90", "gdn", 3),
        ("flashinfergdn_kernels", "gdn", 12),
        ("FlashAttnFwdSm90", "attention", 1),
        ("fused_moe_kernel", "moe", 8),
        ("_causal_conv1d_fwd_kernel", "conv", 3),
    ],
)
def test_a_librarys_kernels_land_in_their_op_and_no_other(steps, kernel, op, per_step):
    for step in steps:
        assert [span.op for span in step.spans for event in span.events if kernel in event.name] == [op] * per_step


def test_the_ops_add_up_to_the_union_of_busy_time(steps, gpu):
    edges = sorted([(r["ts"], 1) for r in gpu] + [(r["ts"] + r["dur"], -1) for r in gpu])
    busy_us, running, previous = 0.0, 0, 0.0
    for moment, change in edges:
        busy_us += moment - previous if running else 0
        running, previous = running + change, moment
    step_ms = [sum(event.ms for span in step.spans for event in span.events) for step in steps]
    assert sum(step_ms) == pytest.approx(busy_us / 1e3, rel=1e-5)
    # These steps waited for the host.
    assert [step.elapsed_ms for step in steps] == pytest.approx([16.98, 17.11], abs=0.01)


@pytest.mark.parametrize(("op", "reported_ms"), [("moe", 46.34), ("gdn", 6.19), ("attention", 4.50), ("conv", 1.65)])
def test_twelve_periods_give_the_runs_report(steps, op, reported_ms):
    assert 12 * op_ms(steps, op) / len(steps) == pytest.approx(reported_ms, rel=0.01)


def test_tensorboard_gives_each_op_the_same_gpu_time(steps, tmp_path):
    data = RunProfileData.parse("qwen35-122b-tp4", "0", str(EXPORT), str(tmp_path))
    device_us = {op.name: op.device_duration for op in data.op_list_groupby_name}
    assert all(device_us[op_label(block, op)] > 0 for block, ops in BLOCKS for op in ops)
    for op in ("gdn", "attention", "moe"):
        assert device_us[op_label(op, op)] / 1e3 == pytest.approx(op_ms(steps, op), rel=0.01)


def test_hta_finds_every_gpu_event_and_its_launch(gpu, tmp_path):
    shutil.copy(EXPORT, tmp_path)
    analysis = TraceAnalysis(trace_dir=str(tmp_path))
    by_type, by_kernel = analysis.get_gpu_kernel_breakdown(visualize=False, num_kernels=100)
    # HTA rounds each event inwards to whole microseconds.
    assert by_type["sum"].sum() == pytest.approx(sum(record["dur"] for record in gpu), abs=2 * len(gpu))
    assert by_kernel.loc[by_kernel["sum (us)"].idxmax(), "name"] == "fused_moe_kernel"
    frame = analysis.t.get_trace(0)
    assert list(frame[frame["stream"] > 0]["index_correlation"] > 0) == [True] * len(gpu)


def test_an_export_has_no_kernels_that_overlap_on_a_stream_which_perfetto_would_drop(trace, tmp_path):
    def overlaps(records):
        kernels = sorted((r for r in records["traceEvents"] if r.get("cat") == "kernel"), key=lambda r: r["ts"])
        return len(kernels), sum(b["ts"] < a["ts"] + a["dur"] for a, b in pairwise(kernels))

    again = json.loads(gzip.decompress(write_trace(trace, tmp_path, "again").read_bytes()))
    assert (overlaps(trace), overlaps(again)) == ((286, 2), (286, 0))
    assert busy_ms(again) == pytest.approx(busy_ms(trace), rel=1e-5)
