"""Replicas that share experts take their steps together."""

import random
from functools import partial

import pytest

import layersim
from layersim.serving.batch import ServedRequest
from layersim.serving.lock_step import Member, serve
from layersim.serving.run import IN_UNISON
from layersim.serving.scheduler import Scheduler


def step_ms(step):
    return 2 + 0.1 * sum(piece.length for piece in step.prompts) + 0.05 * step.decoding


def scheduler(free_bytes=10**6):
    return Scheduler(64, 16, free_bytes, lambda tokens: tokens)


def times_of(requests):
    return [ms for each in requests for ms in (each.arrived_ms, each.first_token_ms, each.last_token_ms)]


@pytest.mark.parametrize("concurrency", [None, 5])
@pytest.mark.parametrize("free_bytes", [10**6, 400])
def test_replicas_with_the_same_requests_are_served_as_a_lone_one_is(concurrency, free_bytes):
    def requests():
        draw = random.Random(0)
        sizes = [(draw.randint(20, 100), draw.randint(1, 60)) for _ in range(30)]
        return [ServedRequest(*size, 0 if concurrency else 37.3 * number) for number, size in enumerate(sizes)]

    list(serve([Member(scheduler(free_bytes), alone := requests(), concurrency)], step_ms))
    joined = requests(), requests()
    list(serve([Member(scheduler(free_bytes), own, concurrency) for own in joined], step_ms))
    assert times_of(joined[0]) == times_of(joined[1]) == pytest.approx(times_of(alone))


def test_a_replica_decodes_at_the_pace_of_anothers_prefill():
    short, long = ServedRequest(10, 5), ServedRequest(192, 1)
    members = [Member(scheduler(), [short], 1, 3), Member(scheduler(), [long], 1, 1)]
    steps = list(serve(members, step_ms))
    assert [step.mean_tokens for step in steps] == [(30 + 64) / 4, (3 + 64) / 4, (3 + 64) / 4, 3 / 4]
    assert times_of([short, long]) == pytest.approx([0, 8.4, 3 * 8.4 + 2 * 2.05, 0, 3 * 8.4, 3 * 8.4])


def test_uneven_requests_slow_the_replicas_that_share_experts():
    stream = {"mode": "serve", "input": 2048, "chunk": 2048, "concurrency": 16, "requests": 64, "host_us": 0}
    run = partial(layersim.simulate, "qwen35-35b", gpu="h200", dp=8, expert_ranks=4, **stream)
    even, uneven = run(output=32), run(output="24-40")
    assert IN_UNISON in even.warnings and IN_UNISON not in uneven.warnings
    assert uneven.serving.tpot_ms > 1.2 * even.serving.tpot_ms
    assert uneven.total_ms <= uneven.step_ms * (1 + 1e-9)

    def prefill_ms(result, op):
        return sum(row.ms for row in result.ops if (row.op, row.phase) == (op, "prefill"))

    # Each prompt costs its own step of attention, but the experts still see each token once.
    assert prefill_ms(uneven, "gdn") > 2 * prefill_ms(even, "gdn")
    assert prefill_ms(uneven, "combine") < 1.7 * prefill_ms(even, "combine")


def test_a_stream_is_refused_once_a_decode_step_outgrows_deepeps_low_latency_mode():
    layout = {"gpu": "h200", "dp": 8, "expert_ranks": 8, "all2all": "deepep"}
    run = partial(layersim.simulate, "qwen35-35b", mode="serve", input=8, output=30, draft=8, **layout)
    assert run(concurrency=8 * 113, requests=8 * 113).serving.most_running == 8 * 113
    with pytest.raises(layersim.LayersimError, match=r"at most 1,024 tokens .* decode step has 1,026"):
        run(concurrency=8 * 114, requests=8 * 114)
