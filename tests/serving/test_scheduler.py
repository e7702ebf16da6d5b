import csv
import random
from pathlib import Path

import pytest

from layersim import LayersimError
from layersim.serving.scheduler import Scheduler, ServedRequest, serve

SCHEDULE = Path(__file__).parents[3] / "shared" / "reference" / "schedule.csv"


def scheduler(budget=8192, blocks=10**6):
    return Scheduler(budget, 128, blocks, lambda tokens: -(-tokens // 16))


def test_every_step_is_the_one_that_vllm_scheduled():
    if not SCHEDULE.exists():
        pytest.skip(f"{SCHEDULE} is not there")
    theirs = [(int(row["sequences"]), int(row["tokens"])) for row in csv.DictReader(SCHEDULE.read_text().splitlines())]
    steps = serve(scheduler(), [ServedRequest(1024, 128) for _ in range(64)], lambda step: 10, 32)
    assert [(len(step), sum(piece.length for piece in step)) for step in steps] == [each for each in theirs if each[0]]


def test_a_long_prompt_is_chunked_and_an_idle_server_waits_for_the_next_request():
    first, second = requests = ServedRequest(250, 3), ServedRequest(10, 1, arrived_ms=1000)
    steps = [(piece.prefix, piece.length) for (piece,) in serve(scheduler(100), requests, lambda step: 10, None)]
    assert steps == [(0, 100), (100, 100), (200, 50), (250, 1), (251, 1), (0, 10)]
    assert (first.first_token_ms, first.last_token_ms, second.first_token_ms) == (30, 50, 1010)


@pytest.mark.parametrize("seed", range(10))
def test_a_full_cache_preempts_and_every_request_still_ends(seed):
    draw, small = random.Random(seed), scheduler(64, blocks=20)
    requests = [ServedRequest(draw.randint(1, 150), draw.randint(1, 150)) for _ in range(30)]
    computed = 0
    for step in serve(small, requests, lambda step: 1, 8):
        assert sum(small.blocks_for(piece.prefix + piece.length) for piece in step) <= 20
        assert 0 < sum(piece.length for piece in step) <= 64
        computed += sum(piece.length for piece in step)
    assert all(request.generated == request.output_tokens for request in requests)
    assert computed > sum(request.prompt_tokens + request.output_tokens - 1 for request in requests)


def test_a_request_that_can_never_fit_is_refused_before_any_step():
    with pytest.raises(LayersimError, match="needs 21 blocks of the KV cache, which has 20"):
        next(serve(scheduler(blocks=20), [ServedRequest(1, 1), ServedRequest(320, 2)], lambda step: 1, 1))
