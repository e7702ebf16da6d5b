"""How a step is cut into passes changes nothing, and blocks leave all arithmetic to ops."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layersim.spec.request.parallelism import Parallelism, shard
from layersim.spec.request.values import ROUTINGS
from tests.blocks.small import HYBRID, build, passes_of, prefill, random_sequences, randomised, run
from tests.ops.compare import relative_error


@pytest.fixture
def model():
    return randomised(build(shard(HYBRID)))


def test_packed_equals_separate(model):
    sequences = random_sequences(65, 1, 2, 17, 17, 64, 3)
    separate = torch.cat([prefill(model, [ids]) for ids in sequences])
    assert relative_error(prefill(model, sequences), separate) < 1e-4


@pytest.mark.parametrize(
    ("lengths", "chunk"),
    [
        pytest.param((6, 1, 3), 1, id="token by token"),
        pytest.param((9, 4), 2, id="shorter than the conv"),
        pytest.param((15, 18, 2, 16), 16, id="one token in, and one left over"),
        pytest.param((70, 3, 130, 20), 50, id="across sequences"),
        pytest.param((200,), 64, id="at the scan's chunks"),
        pytest.param((5, 7), 100, id="longer than the step"),
    ],
)
def test_chunked_equals_unchunked(model, lengths, chunk):
    sequences = random_sequences(*lengths)
    assert relative_error(prefill(model, sequences, chunk), prefill(model, sequences)) < 1e-4


@pytest.mark.parametrize("chunk", [None, 7])
def test_a_repeated_step_does_not_see_the_caches_of_the_one_before(model, chunk):
    passes = passes_of(model, random_sequences(2, 19, 5), chunk)
    first = run(model, passes)
    assert torch.equal(run(model, passes), first)
    for part in model.parts():
        for caches in part.caches().values():
            for cache in caches:
                cache.fill_(100)
    assert torch.equal(run(model, passes), first)


def test_the_seed_fixes_weights_and_tokens():
    def logits(seed):
        model = build(shard(HYBRID), seed=seed).initialise()
        return run(model, model.prepare((9, 4)))

    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))


def test_a_lone_rank_gets_only_words_that_it_holds():
    [(ids, _)] = build(shard(HYBRID, Parallelism(4), index=2)).prepare((500,))
    assert set(ids.tolist()) == set(range(48, 72))


class OutsideOps(TorchDispatchMode):
    """A runner, and a record of the ATen calls that do not go through it."""

    def __init__(self):
        super().__init__()
        self.in_op, self.seen = False, set()

    def runner(self, block, op, args):
        self.in_op = True
        result = op.reference(*args)
        self.in_op = False
        return result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not self.in_op:
            self.seen.add(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("tp", "ep", "chunk"), [(1, False, None), (4, True, 8)])
def test_between_ops_there_are_only_views(routing, tp, ep, chunk):
    outside = OutsideOps()
    model = build(shard(HYBRID, Parallelism(tp, ep)), outside.runner, routing=routing).initialise()
    passes = model.prepare((5, 5, 4), chunk)
    run(model, passes)  # builds the batches' tables
    with outside:
        for ids, batch in passes:
            model(ids, batch)
    assert outside.seen
    assert [func for func in outside.seen if not func.is_view] == []
