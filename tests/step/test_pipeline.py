import json
import random
from functools import partial
from itertools import combinations, pairwise

import pytest

import layersim
from layersim import LayersimError
from layersim.estimate.links import sends_ms
from layersim.planning.training.schedule import StageTime, in_flight, schedule_time
from layersim.planning.training.stages import balanced
from layersim.spec.request.parallelism import Parallelism
from layersim.spec.results.saved import read_result

train = partial(layersim.simulate, "llama31-8b", mode="train", gpu="h200", seqlens=4096, accumulate=8)


def tick_by_tick(times, micro_batches, sends):
    """Megatron's order of passes, on a clock. Returns the time, and the most micro-batches that each stage held."""
    count, queues = len(times), []
    for stage in range(count):
        warm_up = min(count - stage - 1, micro_batches)
        steady = [each for n in range(micro_batches - warm_up) for each in (("F", warm_up + n), ("B", n))]
        cool_down = [("B", n) for n in range(micro_batches - warm_up, micro_batches)]
        queues.append([("F", n) for n in range(warm_up)] + steady + cool_down)
    ended, busy_until, held, most, now = {}, [0] * count, [0] * count, [0] * count, 0
    while any(queues):
        for stage, queue in enumerate(queues):
            if not queue or busy_until[stage] > now:
                continue
            kind, batch = queue[0]
            sender = stage - 1 if kind == "F" else stage + 1
            if 0 <= sender < count and ended.get((sender, kind, batch), now + 1) + sends[min(stage, sender)] > now:
                continue
            busy_until[stage] = ended[stage, *queue.pop(0)] = now + times[stage][kind == "B"]
            held[stage] += 1 if kind == "F" else -1
            most[stage] = max(most[stage], held[stage])
        now += 1
    return max(end + time.tail for end, time in zip(busy_until, times, strict=True)), most


def test_the_schedule_equals_a_step_by_step_simulation():
    draw = random.Random(0)
    for _ in range(200):
        count, micro_batches = draw.randint(1, 6), draw.randint(1, 10)
        times = [StageTime(draw.randint(1, 9), draw.randint(1, 18), draw.randint(0, 30)) for _ in range(count)]
        sends = [draw.randint(0, 5) for _ in range(count - 1)]
        held = [in_flight(stage, count, micro_batches) for stage in range(count)]
        assert (schedule_time(times, micro_batches, sends), held) == tick_by_tick(times, micro_batches, sends)
    assert schedule_time([StageTime(1, 2)] * 4, 8) == (8 + 4 - 1) * 3


def test_the_cuts_make_the_largest_stage_least():
    costs = [3, 1, 4, 1, 5, 9, 2, 6, 12]
    for parts in range(1, 10):
        every = (pairwise((0, *cuts, 9)) for cuts in combinations(range(1, 9), parts - 1))
        least = min(max(sum(costs[start:end]) for start, end in runs) for runs in every)
        assert max(sum(costs[at] for at in run) for run in balanced(costs, parts)) == least


def test_stages_share_the_work_and_the_weights(tmp_path):
    whole, piped = train(), train(pp=4)
    assert (piped.gpus, sum(stage.layers for stage in piped.stages)) == (4, 32)
    assert piped.stages[-1].layers < piped.stages[0].layers
    assert piped.compute_ms == pytest.approx(whole.compute_ms / 4)
    assert (8 + 3) / 8 * 0.97 < piped.total_ms / piped.compute_ms < (8 + 3) / 8 * 1.1
    assert sum(piped.phases_ms.values()) == pytest.approx(piped.total_ms)
    assert piped.mfu / whole.mfu == pytest.approx(piped.tokens_per_s_per_gpu / whole.tokens_per_s_per_gpu)
    for part in ("weights", "gradients", "optimizer"):
        assert sum(getattr(s.memory_gib, part) for s in piped.stages) == pytest.approx(getattr(whole.memory_gib, part))
    each = [stage.memory_gib.activations / stage.layers for stage in piped.stages]
    assert [size / each[0] for size in each[:3]] == pytest.approx([1, 3 / 4, 2 / 4], rel=0.05)
    assert piped.memory_gib.peak == max(stage.memory_gib.peak for stage in piped.stages)
    (path := tmp_path / "run.json").write_text(json.dumps(piped.to_dict()))
    assert read_result(path) == piped


def test_one_micro_batch_passes_the_stages_in_turn():
    whole, piped = train(accumulate=1), train(accumulate=1, pp=4)
    passes_ms = whole.total_ms - whole.phases_ms["optimizer"]
    send_ms = next(row.ms for row in piped.ops if row.op == "send")
    assert passes_ms < piped.total_ms - send_ms < whole.total_ms
    assert send_ms == pytest.approx(2 * sum(sends_ms("h200", Parallelism(pp=4), 4096 * 4096 * 2, None)))


def test_a_what_if_runs_the_schedule_again():
    before = train(pp=2, dp=2)
    same, faster = (train(pp=2, dp=2, what_if={"linear": gain}) for gain in ("1x", "2x"))
    assert same.total_ms == pytest.approx(before.total_ms)
    assert faster.phases_ms["pipeline"] < 0.9 * before.phases_ms["pipeline"]
    assert before.training.dp_traffic_ms == pytest.approx(train(dp=2).training.dp_traffic_ms / 2)


def test_only_stages_on_different_nodes_use_the_network():
    first, middle, last = sends_ms("h200", Parallelism(4, pp=4), 1e8, None)
    assert first == last < middle == pytest.approx(2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        *(("tiny", {"mode": mode}, f"not for --mode {mode}") for mode in ("prefill", "decode", "serve")),
        ("tiny", {"pp": 999}, "more stages"),
        ("qwen35-2b", {}, "shares the embedding"),
        ("llama31-8b", {"what_if": {"attention": "95us"}}, "a time for each call"),
    ],
)
def test_what_is_not_modelled_is_refused(model, options, message):
    with pytest.raises(LayersimError, match=message):
        layersim.simulate(model, **{"mode": "train", "pp": 2, "gpu": "h200"} | options)
