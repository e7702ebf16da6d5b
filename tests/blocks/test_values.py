"""Gate settings and routings do what their names say."""

import pytest
import torch

from layersim.spec.models.blocks import MoeSpec
from layersim.spec.request.parallelism import shard
from tests.blocks.small import HYBRID, build, run, watch

TOKENS, EXPERTS, TOP_K = 512, 32, 2
MOE = MoeSpec(experts=EXPERTS, top_k=TOP_K, width=8)


def calls_of(op, config, **values):
    seen = []
    model = build(shard(config), watch(op, seen), **values).initialise()
    run(model, model.prepare((TOKENS,)))
    return seen


def loads(routing):
    """[layers, experts]: the tokens that each expert gets."""
    config = HYBRID.model_copy(update={"blocks": {"moe": MOE}, "pattern": (("moe",),), "layers": 2})
    ids = [args[4] for args, _ in calls_of("moe", config, routing=routing)]
    return torch.stack([chosen.flatten().bincount(minlength=EXPERTS) for chosen in ids])


@pytest.mark.parametrize(("gates", "remembering"), [("decaying", 0), ("mixed", 2), ("none", 8)])
def test_gates_set_how_many_of_the_eight_heads_never_forget(gates, remembering):
    first, second = calls_of("gdn", HYBRID, gates=gates)
    for args, _ in (first, second):
        kept = args[3].sum(0).exp()
        assert (kept > 0.9999).sum() == remembering
        assert (kept < 1e-6).sum() == 8 - remembering


def test_initial_gates_decay_at_many_rates():
    (args, _), _ = calls_of("gdn", HYBRID, gates="init")
    rates = -args[3].mean(0)
    assert rates.min() > 0
    assert rates.max() > 2 * rates.min()


def test_balanced_routing_loads_all_experts_alike():
    assert loads("balanced").unique().tolist() == [TOKENS * TOP_K // EXPERTS]


def test_skewed_routing_has_a_few_busy_experts_that_are_not_neighbours():
    for layer in loads("skewed"):
        busiest, experts = layer.topk(4)
        assert busiest[0] > 5 * TOKENS * TOP_K / EXPERTS
        assert busiest.sum() > 0.4 * TOKENS * TOP_K
        assert experts.max() - experts.min() >= EXPERTS // 4


def test_random_routing_lies_between_the_two():
    assert loads("balanced").max() < loads("random").max() < loads("skewed").max()
