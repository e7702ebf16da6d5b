import json
import time

import pytest
import torch

from layersim.trace.attribute import Event, IncompleteTrace, Span, Step, attribute, kernel_ms
from layersim.trace.labels import op_label, step_label
from tests.trace.busy import busy_ms


def names(events):
    return [event.name for event in events]


def all_events(step):
    return [event for span in step.spans for event in span.events] + list(step.unattributed)


def test_the_owner_is_the_label_around_the_launch_not_the_one_open_while_it_runs(made):
    made.step("timed", 0, 100)
    made.op("mlp", "linear", 10, 10)
    made.op("mlp", "swiglu", 30, 60)
    made.op("mlp", "view", 92, 2)
    made.kernel("gemm", 12, 40, 1000)
    made.kernel("triton", 35, 1040, 500, api="cuLaunchKernelEx")
    made.gpu("Memset", 1540, 250, made.launch(38, "cudaMemsetAsync"), cat="gpu_memset")
    made.add("gpu_user_annotation", op_label("mlp", "linear"), 40, 1000, pid=0, tid=13)
    made.add("gpu_user_annotation", step_label("timed"), 40, 1750, pid=0, tid=13)
    made.records.reverse()
    spans = (
        Span("mlp", "linear", (Event("gemm", 1.0),)),
        Span("mlp", "swiglu", (Event("triton", 0.5), Event("Memset", 0.25))),
        Span("mlp", "view", ()),
    )
    assert attribute(made.trace, "cuda") == [Step("timed", spans, (), elapsed_ms=1.75)]
    assert busy_ms(made.trace) == 1.75


def test_overlap_goes_to_the_event_that_started_first(made):
    made.step("timed", 0, 100)
    made.kernel("first", 1, 1000, 1000)
    made.kernel("hidden", 3, 1100, 100)
    made.kernel("overlapping", 5, 1500, 1000)
    made.kernel("after a gap", 7, 4000, 250)
    [step] = attribute(made.trace, "cuda")
    assert [event.ms for event in step.unattributed] == [1.0, 0.0, 0.5, 0.25]
    assert busy_ms(made.trace) == 1.75


def test_elapsed_time_runs_from_the_first_event_to_the_last_end_and_includes_gaps(made):
    made.step("gaps", 0, 100)
    made.kernel("first", 1, 1000, 500)
    made.kernel("ends last", 3, 3000, 2000)
    made.kernel("starts last", 5, 3500, 100)
    made.kernel("outside the steps", 150, 6000, 100)
    made.step("idle", 200, 100)
    gaps, idle = attribute(made.trace, "cuda")
    assert (gaps.elapsed_ms, sum(event.ms for event in gaps.unattributed)) == (4.0, 2.5)
    assert idle.elapsed_ms == 0


def test_what_is_unattributed_and_what_is_left_out(made):
    made.gpu("queued before profiling", 0, 100, 9001)
    made.kernel("warm-up", 1, 100, 100)
    made.step("b", 60, 30)
    made.step("a", 10, 30)
    made.op("gdn", "conv", 12, 10)
    made.kernel("conv", 13, 200, 100)
    made.kernel("other thread", 15, 300, 100, tid=8)
    made.gpu("no launch", 400, 100, 9002)
    made.kernel("between ops", 30, 500, 100)
    made.kernel("probe", 50, 600, 150)
    made.op("outside", "steps", 48, 5)
    made.kernel("next", 61, 700, 100)
    made.gpu("trailing", 900, 100, 9003)
    a, b = attribute(made.trace, "cuda")
    assert a.spans == (Span("gdn", "conv", (Event("conv", 0.1),)),)
    assert names(a.unattributed) == ["other thread", "no launch", "between ops"]
    assert b == Step("b", (), (Event("next", 0.1),), elapsed_ms=0.1)


def test_nested_ops_count_once(made):
    made.step("timed", 0, 5000)
    made.op("moe", "outer", 10, 3000)
    made.op("moe", "inner", 10, 1000)
    made.kernel("in", 20, 100, 10)
    made.kernel("out", 2000, 2100, 10)
    [step] = attribute(made.trace, "cuda")
    assert [(span.op, names(span.events)) for span in step.spans] == [("outer", ["out"]), ("inner", ["in"])]
    [step] = attribute(made.trace, "cpu")
    assert [span.events for span in step.spans] == [(Event("cpu", 2.0),), (Event("cpu", 1.0),)]


@pytest.mark.parametrize("api", ["cudaLaunchKernel", "cudaLaunchKernelExC", "cuLaunchKernel", "cuLaunchKernelEx"])
def test_a_lost_kernel_is_an_error(made, api):
    made.step("timed", 0, 100)
    made.kernel("kept", 1, 10, 10)
    made.launch(2, api)
    with pytest.raises(IncompleteTrace, match="lost 1 of the 2 kernels launched in step 'timed'"):
        attribute(made.trace, "cuda")


def test_a_trace_without_any_gpu_event_is_an_error(made):
    made.step("timed", 0, 100)
    with pytest.raises(IncompleteTrace, match="no GPU events"):
        attribute(made.trace, "cuda")


def test_calls_that_launch_no_kernel_of_a_step_are_not_losses(made):
    made.step("timed", 0, 100)
    made.kernel("kept", 1, 10, 10)
    for ts, api in enumerate(["cudaLaunchHostFunc", "cudaFuncSetAttribute", "cudaMemcpyAsync"], start=5):
        made.launch(ts, api)
    made.launch(200)
    assert names(attribute(made.trace, "cuda")[0].unattributed) == ["kept"]


@pytest.mark.parametrize("carrier", [0, 1])
def test_a_driver_launch_inside_a_runtime_launch_is_one_kernel(made, carrier):
    made.step("timed", 0, 100)
    made.op("mlp", "linear", 5, 20)
    numbers = made.launch(10, dur=8), made.launch(12, "cuLaunchKernel")
    made.gpu("gemm", 50, 10, numbers[carrier])
    assert names(attribute(made.trace, "cuda")[0].spans[0].events) == ["gemm"]


def test_kernel_ms_gives_whole_durations_in_time_order(made):
    made.kernel("void spin_kernel(long)", 2, 600, 2000)
    made.kernel("void spin_kernel(long)", 1, 100, 1000)
    made.kernel("gemm", 3, 3000, 10)
    made.add("cpu_op", "spin_kernel", 0, 5)
    assert kernel_ms(made.trace, "spin") == [1.0, 2.0]


def test_the_recorded_trace(labelled, expected):
    [step] = attribute(labelled, "cuda")
    assert len(all_events(step)) == 679
    assert busy_ms(labelled) == pytest.approx(23.45, abs=0.005)
    assert sum(event.ms for event in all_events(step)) == pytest.approx(busy_ms(labelled))
    assert len(step.spans) == 115 + 18 + 6 + 2
    for label, records in expected.items():
        events = [e for span in step.spans if op_label(span.block, span.op) == label for e in span.events]
        assert sorted(names(events)) == sorted(record["name"] for record in records)
        assert sum(e.ms for e in events) == pytest.approx(sum(r["dur"] for r in records) / 1e3, rel=0.01)
    for op, proof in [("gdn", "CPDeltaRulePrefillSm90"), ("attention", "FlashAttnFwdSm90")]:
        assert all(proof in " ".join(names(span.events)) for span in step.spans if span.op == op)


def test_the_recorded_trace_less_one_kernel(labelled):
    records = labelled["traceEvents"]
    records.remove(next(record for record in records if record.get("cat") == "kernel"))
    with pytest.raises(IncompleteTrace, match="lost 1 of"):
        attribute(labelled, "cuda")


def test_a_real_cpu_trace(tmp_path):
    label = torch.profiler.record_function
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for name in ("first", "second"):
            with label(step_label(name)):
                with label(op_label('my "mixer"', "wait")):
                    time.sleep(0.01)
                with label(op_label("mlp", "linear")):
                    torch.ones(4, 4) @ torch.ones(4, 4)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    steps = attribute(json.loads((tmp_path / "trace.json").read_text()), "cpu")
    assert [step.name for step in steps] == ["first", "second"]
    for step in steps:
        assert [(span.block, span.op) for span in step.spans] == [('my "mixer"', "wait"), ("mlp", "linear")]
        assert step.spans[0].events[0].ms >= 9


def test_a_long_trace_takes_no_quadratic_time(made):
    for call in range(10_000):
        if call % 1000 == 0:
            made.step(str(call), call * 10, 10_000)
        made.op("mlp", "linear", call * 10 + 1, 8)
        made.kernel("gemm", call * 10 + 2, call * 20 + 50, 15)
    started = time.process_time()
    steps = attribute(made.trace, "cuda")
    assert time.process_time() - started < 2
    assert [len(all_events(step)) for step in steps] == [1000] * 10
