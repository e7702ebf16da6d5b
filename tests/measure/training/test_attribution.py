"""Backward kernels go to the call that caused them, and memory is followed through the whole step."""

import pytest
import torch

from layersim.measure.profiling import record
from layersim.measure.step.job import Job
from layersim.measure.training.meter import metering
from layersim.measure.training.stepper import TrainingStepper
from layersim.spec.cards import CPU, GIB
from layersim.spec.models.blocks import MlpSpec
from layersim.spec.request.options import make_request
from layersim.step.setup import make_setup
from layersim.trace.attribute import attribute
from layersim.trace.backward import Cause, causes, is_node, with_node_labels
from layersim.trace.labels import op_label, step_label
from tests.blocks.small import HYBRID

# Its matrices fill FP8 tiles, and its layers' results outweigh the scratch of any one call.
WIDE = HYBRID.model_copy(
    update={
        "hidden": 48,
        "layers": 6,
        "blocks": {"attention": HYBRID.blocks["attention"], "mlp": MlpSpec(width=512)},
        "pattern": (("attention", "mlp"),),
    }
)
NODE = "autograd::engine::evaluate_function: "


def stepper_for(seqlens, model=HYBRID, **options):
    setup = make_setup(make_request(model, mode="train", seqlens=seqlens, layers="all", **options), CPU)
    return TrainingStepper(Job(setup.plan, setup.request.values, CPU, setup.choice))


def test_kernels_follow_their_nodes_numbers_and_recomputed_ones_their_labels():
    def host(name, start, length, **args):
        return {"cat": "cpu_op", "name": name, "ts": start, "dur": length, "tid": 1, "args": args}

    def kernel(name, launched):
        shared = {"dur": 1, "args": {"correlation": launched}}
        launch = {"cat": "cuda_driver", "name": "cuLaunchKernel", "ts": launched, "tid": 1, **shared}
        return launch, {"cat": "kernel", "name": name, "ts": 1000 + launched, "tid": 7, **shared}

    def node(name, start, number):
        return host(NODE + name, start, 18, **({} if number is None else {"Sequence number": number}))

    records = [host(step_label("train"), 0, 200), node("Mm", 20, 14), host(op_label("mlp", "swiglu"), 22, 5)]
    records += [node("Alias", 40, 12), node("Scan", 60, 10), host(NODE + "Inner", 62, 5, **{"Sequence number": 14})]
    records += [node("torch::autograd::AccumulateGrad", 80, None)]
    launches = {"again": 23, "gemm": 30, "add": 41, "scan_bwd": 63, "sum": 81, "stray": 150}
    records += [record for name, at in launches.items() for record in kernel(name, at)]
    (step,) = attribute(with_node_labels({"traceEvents": records}), "cuda")
    nodes = [span for span in step.spans if is_node(span)]
    found = zip(nodes, causes(nodes, [range(10, 12), range(13, 15)]), strict=True)
    assert {event.name: cause for span, cause in found for event in span.events} == {
        "gemm": Cause(1, own=True),
        "add": Cause(1, own=False),
        "scan_bwd": Cause(0, own=True),
        "sum": Cause(0, own=False, into_weight=True),
    }
    assert [(span.op, span.events[0].name) for span in step.spans if not is_node(span)] == [("swiglu", "again")]
    assert [event.name for event in step.unattributed] == ["stray"]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_in_a_real_trace_each_operation_lands_on_its_op(checkpoint):
    """Some ATen operations are given a kernel each, as they would have on a GPU."""
    stepper = stepper_for("9+4", checkpoint=checkpoint, accumulate=2, preset="transformers")
    stepper.step(stepper.plain())
    runner = stepper.labelled({})

    def work():
        with torch.profiler.record_function(step_label("train")):
            stepper.step(runner)

    trace = record(stepper.device, lambda: None, work)
    launching = ("convolution", "convolution_backward", "_log_softmax_backward_data", "_fused_adamw_", "add", "add_")
    for number, op in enumerate([r for r in trace["traceEvents"] if r["name"].removeprefix("aten::") in launching]):
        shared = {"ts": op["ts"], "tid": op["tid"], "dur": 0.001, "args": {"correlation": number}}
        trace["traceEvents"] += [
            {**shared, "cat": "cuda_runtime", "name": "launch"},
            {**shared, "cat": "kernel", "name": op["name"][6:]},
        ]
    step = runner.in_order(*attribute(with_node_labels(trace), "cuda"))
    owners = {}
    for call, span in zip(stepper.job.plan.calls, step.spans, strict=True):
        for event in span.events:
            owners.setdefault(event.name, set()).add((call.op, call.phase))
    assert owners["convolution"] == {("row_conv", "forward"), *[("row_conv", "recompute")] * checkpoint}
    assert owners["convolution_backward"] == {("row_conv", "backward")}
    assert owners["_log_softmax_backward_data"] == {("loss", "backward")}
    assert owners["_fused_adamw_"] == {("optimizer", "optimizer")}
    sums = {op for op, phase in owners["add"] | owners["add_"] if phase == "backward"}
    assert {"autograd", "accumulate", "norm"} <= sums
    assert "linear" not in sums
    assert step.unattributed == ()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"checkpoint": True},
        {"accumulate": 2, "optimizer_state": "fp32"},
        {"checkpoint_policy": "selective", "model": WIDE},
        {"dtype": "fp8-row", "model": WIDE},
    ],
    ids=["plain", "checkpoint", "accumulate", "selective", "fp8"],
)
def test_memory_from_each_calls_footprint_is_that_of_the_real_step(options):
    stepper = stepper_for(192, **options)
    checked, plan = stepper.checked_step({}), stepper.job.plan
    counted = plan.mode.memory(plan, None, 0, {plan.calls[at]: found for (at, _), found in checked.footprints.items()})
    with metering(stepper.device) as meter:
        stepper.step(stepper.plain())
        _, peak_bytes = meter.read()
    made = counted.activations + (0 if "accumulate" in options else counted.gradients)
    assert made * GIB == pytest.approx(peak_bytes, rel=0.05)
