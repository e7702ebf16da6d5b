import math
from dataclasses import replace

import pytest
import torch

from layersim import LayersimError
from layersim.measure.op import timing
from layersim.measure.op.inputs import shape_of, timed_inputs
from layersim.measure.op.rounds import Round
from layersim.measure.op.timing import OpCase, check_and_compile, check_trials, only_replays, split_calls, time_case
from layersim.ops import OPS
from layersim.planning.modes import Prefill
from layersim.spec.cards import CPU
from layersim.spec.request.options import make_request
from layersim.spec.request.values import Values
from layersim.trace.attribute import Event, IncompleteTrace, attribute
from layersim.trace.labels import op_label, step_label

DEVICE, LENGTHS = torch.device("cpu"), (5, 11)
REQUEST = make_request("tiny")
SHAPES = {call.op: call.shape for call in Prefill().plan(REQUEST.rank, REQUEST.layers, LENGTHS).calls[::-1]}


@pytest.fixture(autouse=True)
def as_in_a_worker(monkeypatch):
    monkeypatch.setattr(timing, "MOST_CALLS", 2)
    monkeypatch.setattr(timing, "MOST_ROUNDS", 5)
    with torch.no_grad():
        yield


def case(op, backend="torch", passes="forward"):
    return OpCase(op, backend, SHAPES[op], Values(), passes, False, CPU)


@pytest.mark.parametrize("op", SHAPES)
def test_every_op_is_timed_at_the_shape_that_a_model_calls_it_with(op):
    assert shape_of(op, SHAPES[op].dims[::-1], LENGTHS) == SHAPES[op]
    assert check_and_compile(case(op)) < 0.01
    found = time_case(case(op))
    assert 0 < found.p20_ms <= found.ms <= found.p80_ms
    assert found.wall_ms > 0


@pytest.mark.parametrize(
    ("dims", "words"),
    [
        ({"hidden": 8}, "needs the sizes residual and zero_centered"),
        ({"hiden": 8, "residual": 1, "zero_centered": 0}, "did you mean hidden"),
        ({"hidden": 0, "residual": 1, "zero_centered": 0}, "an input would be empty"),
        ({"hidden": 8, "residual": 5, "zero_centered": 0}, "residual would be 1"),
    ],
)
def test_sizes_that_the_op_cannot_have_are_refused(dims, words):
    with pytest.raises(LayersimError, match=words):
        shape_of("norm", tuple(dims.items()), LENGTHS)


def test_mixed_gates_are_those_of_flashqlas_benchmark():
    shape = replace(SHAPES["gdn"], tokens=4096, lengths=(4096,))
    q, _, _, log_decay, beta, state, _ = timed_inputs("gdn", shape, Values("mixed"), DEVICE)
    still = (log_decay == 0).all(dim=0)
    assert 4 * still.sum() == shape["value_heads"]
    # The mean of logsigmoid over a standard normal.
    assert math.isclose(log_decay[:, ~still].mean() * 16, -0.806, rel_tol=0.02)
    assert torch.allclose(q.float().norm(dim=-1), torch.tensor(1.0), atol=0.01)
    assert 0 < beta.min() < beta.max() < 1 and state.abs().mean() > 0.5


def test_each_call_has_inputs_of_its_own_that_never_drift():
    args, seen = timed_inputs("conv", SHAPES["conv"], Values(), DEVICE), []
    drawn = args[2].clone()

    def in_place(x, weight, cache, batch):
        seen.append((x.data_ptr(), x.stride(), id(batch), torch.equal(cache, drawn)))
        cache += 1

    rounds = Round(OPS["conv"], in_place, args, "forward", 3)
    for _ in range(2):
        rounds.prepare()
        rounds.call_all()
    places, strides, batches, intact = map(set, zip(*seen, strict=True))
    assert (len(seen), len(places), strides, len(batches), intact) == (6, 3, {args[0].stride()}, 1, {True})


def test_8_bit_floats_are_rotated_and_get_no_gradient():
    x, weight = torch.randn(4, 8, dtype=torch.bfloat16), torch.randn(2, 8).to(torch.float8_e4m3fn)
    rounds = Round(OPS["linear"], lambda x, w: x @ w.bfloat16().T, (x, weight), "forward+backward", 2)
    rounds.prepare()
    rounds.call_all()
    (first,), (second,) = rounds.results
    assert first.shape == x.shape and torch.equal(first, second)


@pytest.mark.parametrize(("passes", "timed_forwards"), [("backward", 0), ("forward+backward", 2)])
def test_backward_alone_leaves_the_forward_pass_out_of_the_timed_calls(passes, timed_forwards):
    forwards = []

    def counting(*args):
        forwards.append(1)
        return OPS["gdn"].reference(*args)

    args = timed_inputs("gdn", SHAPES["gdn"], Values(), DEVICE)
    rounds = Round(OPS["gdn"], counting, args, passes, 2)
    rounds.prepare()
    forwards.clear()
    rounds.call_all()
    assert len(forwards) == timed_forwards
    assert [gradient.shape for gradient in rounds.results[1]] == [arg.shape for arg in args[:6]]


@pytest.mark.parametrize("op", ["gdn", "norm", "attention", "conv"])
def test_the_references_gradients_pass_in_bf16(op):
    assert 0 < check_trials(case(op, passes="backward"), [SHAPES[op]]) < 0.02


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no_gradient", r"gives no gradient.*wrap it in a torch\.autograd\.Function"),
        ("half_gradient", r"^the gradient of argument 0 is off by (49|50).*where 5% passes"),
    ],
)
def test_a_missing_or_wrong_gradient_is_caught(name, words):
    wrong = case("swiglu", f"tests.kernels_for_sweeps:{name}")
    assert check_trials(wrong, [wrong.shape]) < 0.01
    with pytest.raises(LayersimError, match=words):
        check_trials(replace(wrong, passes="backward"), [wrong.shape])


def test_a_round_that_lost_events_is_left_out():
    whole = [Event("a", 1), Event("b", 2), Event("a", 3), Event("b", 4)]
    assert split_calls([whole, whole[1:], whole], 2) == [whole[:2], whole[2:]] * 2
    for rounds in ([whole, whole[1:], whole[1:]], [whole[1:]] * 3, [[], []]):
        with pytest.raises(IncompleteTrace):
            split_calls(rounds, 2)


def test_a_replay_counts_only_the_graphs_own_kernels():
    def record(category, name, start, duration, number=None):
        args = {"args": {"correlation": number}} if number else {}
        return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "pid": 1, "tid": 1, **args}

    records = [
        record("cuda_runtime", "cudaGraphLaunch", 0, 5, 1),
        record("user_annotation", step_label("bench"), 10, 40),
        record("user_annotation", op_label("bench", "call"), 11, 38),
        record("cuda_runtime", "cudaLaunchKernel", 12, 5, 2),
        record("cuda_runtime", "cudaGraphLaunch", 20, 5, 3),
        record("kernel", "flush", 6, 60, 1),
        record("kernel", "set_seed", 70, 1, 2),
        record("kernel", "norm", 72, 2, 3),
        record("kernel", "norm", 75, 3, 3),
    ]
    (step,) = attribute(only_replays({"traceEvents": records}), "cuda")
    assert step.spans[0].events == (Event("norm", 0.002), Event("norm", 0.003))


def test_a_copy_reads_half_of_its_bytes_and_writes_the_other_half(monkeypatch):
    monkeypatch.setattr(timing, "_time", lambda op, run, args, *_: timing.OpTiming(args[0].nbytes, 0, 0, 0, (), 0))
    assert timing.time_copy(2000, True, CPU) == 1000
