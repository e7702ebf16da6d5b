import csv
import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from layersim.serving import lock_step
from layersim.serving.batch import ServedRequest
from layersim.serving.scheduler import Scheduler, Step
from layersim.spec.request.decoding import Drafts
from layersim.spec.request.workload import Piece

SCHEDULE = Path(__file__).parents[3] / "shared" / "reference" / "schedule.csv"
SEEDS = range(180)


def serve(scheduler, requests, step_ms, concurrency):
    return lock_step.serve([lock_step.Member(scheduler, requests, concurrency)], step_ms)


def pages(tokens):
    return -(-tokens // 16)


def scheduler(budget=8192, capacity=10**6, most=128, **options):
    return Scheduler(budget, most, capacity, pages, **options)


def sizes(steps):
    """Each step's sequences and tokens."""
    return [
        (len(step.prompts) + step.decoding, sum(piece.length for piece in step.prompts) + step.decoding)
        for step in steps
        for _ in range(step.repeats)
    ]


def test_every_step_is_the_one_that_vllm_scheduled():
    if not SCHEDULE.exists():
        pytest.skip(f"{SCHEDULE} is not there")
    theirs = [(int(row["sequences"]), int(row["tokens"])) for row in csv.DictReader(SCHEDULE.read_text().splitlines())]
    steps = serve(scheduler(), [ServedRequest(1024, 128) for _ in range(64)], lambda step: 10, 32)
    assert sizes(steps) == [each for each in theirs if each[0]]


def test_a_long_prompt_is_chunked_and_an_idle_server_waits_for_the_next_request():
    first, second = requests = ServedRequest(250, 3), ServedRequest(10, 1, arrived_ms=1000)
    chunks = [Step((Piece(0, *piece),), 0, 0) for piece in [(0, 100), (100, 100), (200, 50), (0, 10)]]
    assert list(serve(scheduler(100), requests, lambda step: 10, None)) == [
        *chunks[:3],
        Step((), 1, 251.5, 2),
        chunks[3],
    ]
    assert (first.first_token_ms, first.last_token_ms, second.first_token_ms) == (30, 50, 1010)


def test_a_request_waits_for_the_step_that_runs_and_for_the_one_already_scheduled():
    _, late = requests = ServedRequest(10, 500), ServedRequest(10, 1, arrived_ms=1005)
    steps = list(serve(scheduler(), requests, lambda step: 10, None))
    assert late.first_token_ms == 1030
    assert Step((Piece(0, 0, 10),), 1, 112) in steps


def test_without_mixed_steps_the_decoding_requests_wait_for_a_whole_prompt():
    first, late = requests = ServedRequest(10, 6), ServedRequest(250, 2, arrived_ms=15)
    steps = serve(scheduler(100, mixed_steps=False), requests, lambda step: 10, None)
    assert sizes(steps) == [(1, 10), (1, 1), (1, 1), (1, 100), (1, 100), (1, 50), (2, 2), (1, 1), (1, 1)]
    assert (late.first_token_ms, late.last_token_ms, first.last_token_ms) == (60, 70, 90)


def test_a_cached_prefix_is_not_computed():
    steps = serve(scheduler(100, prefix=200), [ServedRequest(250, 1), ServedRequest(290, 1)], lambda step: 1, 2)
    assert [step.prompts for step in steps] == [(Piece(0, 200, 50), Piece(1, 200, 50)), (Piece(0, 250, 40),)]


@pytest.mark.parametrize(("accepted", "steps"), [(1, 100), (2.5, 40), (2.19, 46), (3, 34)])
def test_drafts_yield_the_accepted_tokens_on_average(accepted, steps):
    request = ServedRequest(10, 101)
    assert len(sizes(serve(scheduler(drafts=Drafts(2, accepted)), [request], lambda step: 1, 1))) == 1 + steps
    assert request.generated == 101


def test_the_newest_request_is_preempted_and_later_computes_all_its_tokens_again():
    (old, new), small = (ServedRequest(16, 33), ServedRequest(16, 20)), scheduler(capacity=4)
    steps = list(serve(small, [old, new], lambda step: 1, 2))
    # Both hold two pages until their 17th token is fed back.
    assert sizes(steps) == [(2, 32), *[(2, 2)] * 16, *[(1, 1)] * 16, (1, 33), (1, 1), (1, 1)]
    assert (small.preemptions, new.first_token_ms, old.last_token_ms, new.last_token_ms) == (1, 1, 33, 36)


def test_a_long_output_takes_few_runs_of_steps():
    assert len(list(serve(scheduler(), [ServedRequest(10, 100_000)], lambda step: 1, 1))) < 500


@dataclass
class Case:
    scheduler: Scheduler
    requests: list[ServedRequest]
    concurrency: int | None
    slope: float

    def step_ms(self, step):
        """Sums of these are exact in floating point."""
        keys = round(2 * step.context * step.decoding) / 2
        return 1 + sum(piece.length for piece in step.prompts) / 8 + step.decoding / 4 + self.slope * keys

    def steps(self):
        return serve(self.scheduler, self.requests, self.step_ms, self.concurrency)

    def outcome(self):
        counts, engine = sizes(self.steps()), self.scheduler
        times = [(each.arrived_ms, each.first_token_ms, each.last_token_ms) for each in self.requests]
        return times, counts, engine.preemptions, engine.most_running, engine.least_free_bytes


def random_case(seed):
    draw = random.Random(seed)
    count, prefix = draw.choice([0, 0, 1, 3]), draw.choice([0, 0, 20])
    drafts = Drafts(count, draw.choice([1, 1 + count, round(draw.uniform(1, 1 + count), 2)]))
    longest_in, longest_out, gap_ms = draw.choice([3, 150]), draw.choice([2, 40, 300]), draw.choice([0, 0, 5, 400])
    requests = [ServedRequest(prefix + draw.randint(1, longest_in), draw.randint(1, longest_out)) for _ in range(12)]
    for earlier, request in pairwise(requests):
        request.arrived_ms = earlier.arrived_ms + draw.randint(0, gap_ms)
    page, state = draw.choice([(1, 0), (16, 0), (48, 3)])

    def bytes_for(tokens):
        return state + -(-tokens // page)

    least = max(bytes_for(each.prompt_tokens + each.output_tokens - 1 + count) for each in requests)
    budget, most, capacity = draw.choice([count + 1, 10, 64, 8192]), draw.choice([3, 128]), draw.choice([1, 1, 2, 50])
    # With fractional acceptance, the mean context of a run of steps is only right to within a token.
    slope = draw.choice([0, 1 / 32]) * (drafts.accepted % 1 == 0)
    engine = Scheduler(budget, most, capacity * least, bytes_for, drafts, prefix, mixed_steps=seed % 3 > 0)
    return Case(engine, requests, None if gap_ms else draw.choice([1, 4, 12]), slope)


def test_runs_of_decode_steps_give_exactly_the_times_of_single_steps(monkeypatch):
    in_bulk = [random_case(seed).outcome() for seed in SEEDS]
    monkeypatch.setattr("layersim.serving.lock_step.LONGEST_RUN", 1)
    assert [seed for seed in SEEDS if random_case(seed).outcome() != in_bulk[seed]] == []
    assert sum(preemptions > 0 for _, _, preemptions, *_ in in_bulk) > len(SEEDS) / 10


def test_every_request_ends_within_the_limits_on_memory_tokens_and_sequences():
    for seed in SEEDS:
        case = random_case(seed)
        engine, capacity, width = case.scheduler, case.scheduler.free_bytes, 1 + case.scheduler.drafts.count
        for count, step in enumerate(case.steps()):
            assert count < 20_000, seed
            assert 0 < sum(piece.length for piece in step.prompts) + step.decoding * width <= engine.token_budget, seed
            assert engine.mixed_steps or not (step.prompts and step.decoding), seed
            assert engine.running <= min(engine.most_sequences, case.concurrency or len(case.requests)), seed
            batch, caches = engine.batch, [(each.cached, each.held_bytes) for each in engine.prefilling]
            caches += [(batch.cached[at], batch.held_bytes[at]) for at in range(len(batch.requests))]
            assert all(held >= engine.bytes_for(cached) for cached, held in caches), seed
            assert capacity - sum(held for _, held in caches) == engine.free_bytes >= 0, seed
        assert engine.free_bytes == capacity and engine.least_free_bytes >= 0, seed
        for each in case.requests:
            assert each.generated == each.output_tokens, seed
            assert each.arrived_ms < each.first_token_ms <= each.last_token_ms, seed
